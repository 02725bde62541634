//! The bytes of the protocol, as `docs/protocol.md` gives them. A change here needs a new version.

use super::{
    BulkMessage, FetchPurpose, Frame, Framing, GoodbyeReason, Marker, TransferMode, put_refusal,
    take_refusal,
};
use crate::{
    Bundle, Code, DType, DeviceId, Endpoint, Error, Index, Key, MemberKey, Numbers, Plain, Select,
    Settings, Tensor, Value,
    protocol::ids::Id,
    transport::Chunk,
    value::{Ties, codec},
};

#[test]
fn every_frame_keeps_its_bytes() {
    let error = Error::new(Code::Aborted, "no").with_remedy("go").with_secondary(true);
    let status = (&error).into();
    let value = |mode| Frame::Value { id: Id::new(300), step: 2, edge: "k\n", mode };
    let goodbye = |why| Frame::Goodbye { why, settled: true };
    let admission = |refusal| Frame::Admission {
        epoch: Id::new(6),
        transport: "tcp",
        device_type: "GPU",
        refusal,
    };
    let frames: &[(Frame<'_>, &[u8])] = &[
        (value(TransferMode::Eager), b"\x00\xac\x02\x02\x02k\n\x00"),
        (value(TransferMode::OnRequest), b"\x00\xac\x02\x02\x02k\n\x01"),
        (value(TransferMode::Bulk), b"\x00\xac\x02\x02\x02k\n\x02"),
        (value(TransferMode::Asked(Id::new(9))), b"\x00\xac\x02\x02\x02k\n\x04\x09"),
        (
            Frame::Reply {
                id: Id::new(5),
                fetch: Id::new(6),
                version: 7,
                mode: TransferMode::Bulk,
            },
            &[1, 5, 6, 7, 2],
        ),
        (Frame::Taken { id: Id::new(5) }, &[2, 5]),
        (Frame::Dropped { id: Id::new(5), status }, b"\x03\x05\x0a\x01\x02no\x02go"),
        (Frame::Revoke { id: Id::new(5), status }, b"\x04\x05\x0a\x01\x02no\x02go"),
        (Frame::Want { id: Id::new(5) }, &[5, 5]),
        (Frame::Body { id: Id::new(5) }, &[6, 5]),
        (Frame::Pull { id: Id::new(5), transfer: Id::new(6), epoch: Id::new(8) }, &[7, 5, 6, 8]),
        (Frame::Stop { transfer: Id::new(6) }, &[8, 6]),
        (Frame::Confirm { transfer: Id::new(6), checksum: None }, &[9, 6, 0]),
        (Frame::Confirm { transfer: Id::new(6), checksum: Some(300) }, &[9, 6, 1, 0xac, 2]),
        (Frame::ToSender { transfer: Id::new(6) }, &[10, 6]),
        (Frame::ToReceiver { transfer: Id::new(6) }, &[11, 6]),
        (
            Frame::Fetch {
                fetch: Id::new(5),
                name: "w",
                version: Some(7),
                purpose: FetchPurpose::Read,
                waits: true,
            },
            b"\x0c\x05\x01w\x01\x07\x00\x01",
        ),
        (
            Frame::Fetch {
                fetch: Id::new(5),
                name: "w",
                version: None,
                purpose: FetchPurpose::Renew,
                waits: false,
            },
            b"\x0c\x05\x01w\x00\x04\x00",
        ),
        (Frame::Unfetch { fetch: Id::new(5) }, &[13, 5]),
        (Frame::Description { fetch: Id::new(5), version: 7 }, &[14, 5, 7]),
        (Frame::Refuse { fetch: Id::new(5), status }, b"\x0f\x05\x0a\x01\x02no\x02go"),
        (Frame::Abort { step: 5, status }, b"\x10\x05\x0a\x01\x02no\x02go"),
        (Frame::Ended { first: 5, last: 6 }, &[17, 5, 6]),
        (Frame::Ack { offset: 5 }, &[18, 5]),
        (goodbye(GoodbyeReason::Removed), &[19, 0, 1]),
        (goodbye(GoodbyeReason::Closed), &[19, 1, 1]),
        (goodbye(GoodbyeReason::Damaged), &[19, 2, 1]),
        (
            Frame::Ask { transfer: Id::new(5), epoch: Id::new(6), step: 7, edge: "k\n", seen: 8 },
            b"\x14\x05\x06\x07\x02k\n\x08",
        ),
        (admission(None), b"\x15\x06\x03tcp\x03GPU\x00"),
        (admission(Some(status)), b"\x15\x06\x03tcp\x03GPU\x01\x0a\x01\x02no\x02go"),
        (Frame::Ping, &[22]),
        (Frame::Watch { step: 5 }, &[23, 5]),
        (Frame::Beat { offset: 5, idle: true }, &[24, 5, 1]),
        (value(TransferMode::Streamable), b"\x00\xac\x02\x02\x02k\n\x05"),
        (value(TransferMode::Streaming(Id::new(9))), b"\x00\xac\x02\x02\x02k\n\x06\x09"),
        (Frame::Stream { id: Id::new(5), epoch: Id::new(6) }, &[25, 5, 6]),
        (Frame::Ready { step: 5, edge: "k\n", seen: Some(6) }, b"\x1a\x05\x02k\n\x01\x06"),
        (Frame::Ready { step: 5, edge: "k\n", seen: None }, b"\x1a\x05\x02k\n\x00"),
        (Frame::Read { serve: Id::new(5) }, &[27, 5]),
        (Frame::Skipped { id: Id::new(5) }, &[28, 5]),
    ];
    for (frame, bytes) in frames {
        let mut framed = Vec::new();
        Framing::Plain.append(&mut framed, frame, 0, |_| {}).unwrap();
        assert_eq!(framed, [&[bytes.len() as u8, 0, 0, 0], *bytes].concat(), "{frame:?}");
        let read: Frame<'_> = codec::take(&mut &**bytes).unwrap();
        assert_eq!(format!("{read:?}"), format!("{frame:?}"));
    }
}

#[test]
fn every_marker_keeps_its_bytes_and_is_no_frame_and_shows_damage() {
    let markers = [
        (
            Marker::Chunk { id: Id::new(5 << 32 | 6), offset: 7, len: 300 },
            b"\x2c\x01\x00\xe0\x06\x00\x00\x00\x05\x00\x00\x00\x07\x00\x00\x00\x7c\x54\xce\x71",
        ),
        (
            Marker::Lent { serve: Id::new(5) },
            b"\x00\x00\x00\xe1\x05\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x89\x1a\x17\x07",
        ),
        (
            Marker::End { id: Id::new(5), checksum: 9 },
            b"\x00\x00\x00\xe2\x05\x00\x00\x00\x00\x00\x00\x00\x09\x00\x00\x00\xcd\x39\xd5\xc7",
        ),
    ];
    for (marker, bytes) in markers {
        assert_eq!(&marker.encode(), bytes);
        assert!(Marker::starts(bytes));
        assert_eq!(Marker::first(bytes).unwrap(), Some(marker));
        assert_eq!(Marker::first(&bytes[..19]).unwrap(), None);
        assert!(
            [Framing::Plain, Framing::Checked].iter().all(|it| it.first(bytes).unwrap().is_none())
        );
        for bit in 0..8 * Marker::LEN {
            let mut damaged = *bytes;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Marker::starts(&damaged) && Marker::first(&damaged).is_err(), "{bit}");
        }
    }
}

#[test]
fn every_bulk_message_keeps_its_bytes() {
    let exposed = BulkMessage::Exposed { offset: 5, len: 300, device_type: Some("GPU".into()) };
    let messages: [(_, &[u8]); _] = [
        (BulkMessage::Reaches(vec![true, false]), &[0, 2, 1, 0]),
        (exposed, b"\x01\x05\xac\x02\x01\x03GPU"),
        (BulkMessage::Refused { offset: 5 }, &[2, 5]),
        (BulkMessage::Pulled { offset: 5 }, &[3, 5]),
        (BulkMessage::Arrived, &[4]),
        (BulkMessage::Bytes, &[5]),
        (BulkMessage::More, &[6]),
    ];
    for (message, bytes) in messages {
        assert_eq!(postcard::to_stdvec(&message).unwrap(), bytes);
    }
    let error = Error::new(Code::Aborted, "no").with_remedy("go");
    for (why, bytes) in [(None, &b"\x00"[..]), (Some(&error), b"\x01\x0a\x00\x02no\x02go")] {
        let mut refusal = Vec::new();
        put_refusal(&mut refusal, why);
        assert_eq!(refusal, bytes);
        assert_eq!(take_refusal(bytes).unwrap().map(|it| it.code()), why.map(Error::code));
    }
}

#[test]
fn checked_frames_and_chunks_keep_their_headers() {
    let mut framed = Vec::new();
    let tail = |bytes: &mut Vec<u8>| bytes.extend(b"123456789");
    Framing::Checked.append(&mut framed, &Frame::Body { id: Id::new(5) }, 9, tail).unwrap();
    let header = [11u32, 9, 0x67e9_41f6, 0xcbf4_3926, 0x386d_c912].map(u32::to_le_bytes);
    assert_eq!(framed, [header.as_flattened(), b"\x06\x05123456789"].concat());

    let header = [7u32, 0, 300, 0, 9, 0x4f2c_3b2d].map(u32::to_le_bytes);
    assert_eq!(Chunk::new(&7u64.to_le_bytes(), 300, 9).unwrap().encode(), header.as_flattened());
}

#[test]
fn specs_selections_and_edges_keep_their_bytes() {
    let (settings, strings) =
        (Settings::default(), Tensor::from_strings(&[2], &["a", "bc"]).unwrap());
    let list = Bundle::list([Value::Dead, strings.clone().into()]);
    let tensor = Tensor::zeros(DType::F32, &[2, 300]).unwrap();
    let map = Bundle::map([("t", Value::from(tensor)), ("l", list.into())]).unwrap();
    let (value, mut bytes) = (Value::from(map.with_metadata([("k", "v")])), Vec::new());
    codec::put_spec(&mut bytes, &value);
    let members = b"\x01t\x01\x01\x02\x02\xac\x02\x01l\x02\x02\x00\x00\x00\x01\x07\x01\x02\x13";
    assert_eq!(bytes, [&b"\x02\x02\x01\x01\x01k\x01v"[..], members].concat());
    assert_eq!(codec::take_spec(&mut &*bytes, &settings).unwrap(), value.spec());
    let (one, mut bytes) = (Tensor::zeros(DType::U8, &[3]).unwrap(), Vec::new());
    let tied = Value::from(Bundle::list([&one, &strings, &one]));
    codec::put_form(&mut bytes, &tied, &Ties::of(&tied));
    assert_eq!(
        bytes,
        b"\x02\x03\x00\x00\x01\x04\x01\x03\x01\x07\x01\x02\x13\x01\x04\x01\x03\x01\x02\x00"
    );
    assert_eq!(codec::take_form(&mut &*bytes, &settings).unwrap().nbytes(), 22);
    for wrong in [[2, 1], [2, 2], [3, 0], [0, 2]] {
        bytes.splice(bytes.len() - 2.., wrong);
        assert!(codec::take_form(&mut &*bytes, &settings).is_err(), "{wrong:?}");
    }
    let mut packed = [0; 19];
    crate::Region::source(strings).unwrap().copy_to(&mut packed);
    assert_eq!(&packed, b"\x01\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0abc");

    let slice = Index::Slice { start: Some(1), stop: None, step: -2 };
    let indices = Select::index([Index::At(-1), slice, Index::Pages(vec![3, 0]), Index::Ellipsis]);
    let select = Select::members([("a", Select::All), ("b", indices)]);
    let bytes = b"\x02\x02\x01a\x00\x01b\x01\x04\x00\x01\x01\x01\x02\x00\x03\x02\x02\x06\x00\x03";
    assert_eq!(codec::select_to_bytes(&select, &settings).unwrap(), bytes);

    let plain = Key::between("a", "b", "x").unwrap();
    let on_cpu = Endpoint { device: Some(DeviceId::CPU), ..plain.src().clone() };
    let placed = Key::new(on_cpu, plain.dst().clone(), "x").at(3, -1);
    assert_eq!([plain.edge(), placed.edge()], ["x\n", "x\nCPU:0;;3:-1"]);
}

#[test]
fn plain_values_tuples_and_integer_keys_keep_their_bytes() {
    let tuple = Plain::Numbers { items: Numbers::Ints([1, -300].into()), is_tuple: true };
    let keys = [(MemberKey::Integer(-2), Value::Dead), (MemberKey::Name("-2"), Value::Dead)];
    let values: [(Value, &[u8]); _] = [
        (true.into(), &[3, 0, 1]),
        ((-3).into(), &[3, 1, 5]),
        (u64::MAX.into(), &[3, 2, 9, 255, 255, 255, 255, 255, 255, 255, 255, 0]),
        (2.0.into(), &[3, 3, 0, 0, 0, 0, 0, 0, 0, 0x40]),
        ("é".into(), &[3, 4, 2, 0xc3, 0xa9]),
        (vec![true, false].into(), &[3, 5, 0, 2, 0, 1, 0]),
        (tuple.into(), &[3, 5, 2, 2, 1, 1, 0, 0xd4, 0xfe]),
        (vec![2.0].into(), &[3, 5, 5, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0x40]),
        (Bundle::tuple([Value::Dead]).into(), &[2, 1, 2, 0, 0]),
        (Bundle::keyed(keys).unwrap().into(), b"\x02\x02\x03\x00\x01\x03\x00\x00\x02-2\x00"),
    ];
    for (value, expected) in values {
        let mut bytes = Vec::new();
        codec::put_spec(&mut bytes, &value);
        assert_eq!(bytes, expected, "{value:?}");
        assert_eq!(codec::take_spec(&mut &*bytes, &Settings::default()).unwrap(), value.spec());
    }
}

#[test]
fn the_manual_gives_every_dtype_its_code() {
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/protocol.md");
    let manual = std::fs::read_to_string(manual).unwrap().replace('\n', " ");
    for &dtype in DType::ALL {
        assert!(manual.contains(&format!(" {} `{dtype}`", dtype as u8)), "{dtype}");
    }
}
