//! The committed header is the generated one, and the layouts that plugins rely on do not move.

use std::{mem::offset_of, path::Path};

use plugin_abi::abi::*;

#[test]
fn the_committed_header_is_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let (mut generated, path) = (Vec::new(), root.join("include/tensorlane_plugin.h"));
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(root.join("src/abi.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(std::fs::read(&path).unwrap() == generated, "run this test with UPDATE_HEADER=1");
}

/// Released plugins rely on all of this, so a line here may grow at its end but never change.
#[test]
#[cfg(target_pointer_width = "64")]
fn version_1_keeps_its_layouts() {
    macro_rules! layout {
        ($name:ident: $($field:ident $at:literal),* $(; $size:literal)?) => {
            $(assert_eq!(offset_of!($name, $field), $at, stringify!($name.$field));)*
            $(assert_eq!(size_of::<$name>(), $size, stringify!($name));)?
        };
    }
    layout!(tl_bytes: data 0, len 8; 16);
    layout!(tl_text: text 0; 512);
    layout!(tl_event: kind 0, status 4, op 8, bytes 16; 32);
    layout!(tl_run: address 0, len 8, buffer 16; 24);
    layout!(tl_buffer: id 0, address 8, len 16, device_type 24, ordinal 40, flags 44; 48);
    layout!(tl_copy_function: src 0, dst 16, replaces 32, copy 40; 48);
    layout!(tl_host: size 0, exchange 8, sockets 16);
    layout!(tl_pairing: size 0, is_dialer 4, encrypt 8, bulk_threads 12, silence_limit_ms 16,
        local_address 24, peer_address 40, host 56, handle 64);
    layout!(tl_link: size 0, bulk 4, handle 8, event_fd 16, detail 20, max_runs 536,
        max_staged 544, flags 552, readable_fd 556);
    layout!(tl_region: size 0, writable 4, len 8, runs 16, run_count 24, buffers 32, buffer_count 40);
    layout!(tl_transport: size 0, confidential 4, name 8, device_types 24, probe 40, connect 48,
        close 56, send 64, recv 72, poll 80, disarm 88, expose 96, transfer 104, release 112,
        flags 120, reaches 128, describe 136, register_buffer 144, admit 152, pulled 160, recall 168);
    layout!(tl_instance: size 0, copy_count 4, context 8, transport 16, copies 24);
    layout!(tl_plugin: size 0, abi_version 4, init 8, start 16, stop 24, destroy 32, forget 40);
}

#[test]
fn version_1_keeps_its_numbers() {
    assert_eq!([TL_ABI_VERSION, TL_BULK_NONE, TL_BULK_PULL, TL_BULK_PUSH], [1, 0, 1, 2]);
    let flags =
        [TL_BUFFER_ON_HOST, TL_BUFFER_NIC_COMPATIBLE, TL_BUFFER_REGISTERED, TL_BUFFER_WRITABLE];
    assert_eq!(flags, [1, 2, 4, 8]);
    assert_eq!([TL_LINK_ONE_TYPE, TL_LINK_EXPOSES_AHEAD, TL_LINK_READABLE], [1, 2, 4]);
    assert_eq!(TL_TRANSPORT_COSTLY_PROBE, 1);
    let events =
        [TL_EVENT_FRAMES, TL_EVENT_DONE, TL_EVENT_LENT, TL_EVENT_RELEASED, TL_EVENT_EXPOSED];
    assert_eq!(events, [1, 2, 3, 4, 5]);
    let errors = [
        TL_INVALID_ARGUMENT,
        TL_RESOURCE_EXHAUSTED,
        TL_FAILED_PRECONDITION,
        TL_INTERNAL,
        TL_UNAVAILABLE,
    ];
    assert_eq!(([TL_OK, TL_AGAIN], errors), ([0, -1], [3, 8, 9, 13, 14]));
}
