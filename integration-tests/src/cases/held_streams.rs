//! Transfers that must wait for a stream, which a gate holds until the case opens it.
//!
//! Each runs first as a control, with a tensor that names no stream. The gate is held longer and
//! longer until that brings stale bytes, and then twice as long for the transfer that must wait.
//! Only one process holds a gate at a time, since a driver may wait for a whole device.

use std::{any::Any, time::Duration};

use tensorlane::{DType, Tensor};

use crate::{
    CONTROL_SAW_NOTHING,
    data::{blank, bytes},
    is_second_process,
    side::Side,
};

const HOLDS_MS: [u64; 5] = [15, 60, 250, 1000, 4000];
const PAGE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Memory {
    Host,
    Device,
    /// On the device, with a gate on its stream.
    Held,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Send,
    Small,
    Pages,
    WithinAWorker,
    Fetch,
}

#[derive(Clone, Copy, Debug)]
struct Transfer(Way, Memory, Memory);

pub(super) fn sends(side: &mut Side) {
    use self::{Memory::*, Way::*};
    let transfers = [
        Transfer(Send, Held, Device),
        Transfer(Send, Device, Held),
        Transfer(Send, Held, Host),
        Transfer(Send, Host, Held),
        Transfer(Small, Held, Device),
        Transfer(Small, Host, Held),
        Transfer(Pages, Held, Device),
        Transfer(Pages, Device, Held),
        Transfer(WithinAWorker, Held, Device),
        Transfer(WithinAWorker, Device, Held),
    ];
    assert_ordered(side, &transfers);
}

pub(super) fn fetches(side: &mut Side) {
    assert_ordered(side, &[Transfer(Way::Fetch, Memory::Held, Memory::Device)]);
}

fn assert_ordered(side: &mut Side, transfers: &[Transfer]) {
    if side.device.gates().is_none() {
        return;
    }
    let (mut blind, mut step) = (Vec::new(), 0);
    for &transfer in transfers {
        let mut is_right = |hold_ms, control| {
            step += 1;
            transfer.attempt(side, step, Duration::from_millis(hold_ms), control)
        };
        // The first of its kind may load a kernel, or do anything else that waits for the device.
        assert!(is_right(0, false), "{transfer:?} has brought wrong bytes");
        let holds = &HOLDS_MS[..if blind.is_empty() { HOLDS_MS.len() } else { 2 }];
        let enough = holds.iter().find(|&&hold| !is_right(hold, true));
        let hold = 2 * enough.unwrap_or(&HOLDS_MS[1]);
        assert!(is_right(hold, false), "{transfer:?} did not wait for its stream");
        blind.extend(enough.is_none().then_some(transfer));
    }
    assert!(blind.is_empty(), "{CONTROL_SAW_NOTHING}: {blind:?}");
    if !is_second_process() {
        println!("note: the control saw stale bytes in {0} of {0} transfers", transfers.len());
    }
}

impl Transfer {
    /// Both sides learn whether the right bytes have arrived. The first one sends.
    fn attempt(self, side: &mut Side, step: u64, hold: Duration, control: bool) -> bool {
        let Self(way, from, to) = self;
        let (local, first) = (way == Way::WithinAWorker, !is_second_process());
        let (sends, receives) = (first, first == local);
        let peer = if local { "first" } else { side.peer };
        let len = if way == Way::Small { 100 } else { side.large() / 16 / PAGE * PAGE };
        let (name, sent) = (format!("held {step}"), bytes(len, step));
        let view =
            |tensor: &Tensor| if way == Way::Pages { backwards(tensor) } else { tensor.clone() };

        // All memory is there before a gate is.
        let ready = |memory, contents: &Tensor| match memory {
            Memory::Host => contents.clone(),
            Memory::Device => side.device.upload_later(side.device.blank(len), contents, 1),
            Memory::Held => side.device.blank(len),
        };
        let (source, out) =
            (sends.then(|| ready(from, &sent)), receives.then(|| ready(to, &blank(len))));
        side.device.synchronize(1);
        let mut gate = None::<Box<dyn Any>>;
        let mut gated = |memory, tensor: Tensor, contents: &Tensor| {
            let Some(gates) = side.device.gates().filter(|_| memory != Memory::Host) else {
                return tensor;
            };
            if memory == Memory::Device {
                return tensor.with_stream(gates.no_stream());
            }
            let (tensor, held) = gates.upload_held(tensor, contents, 2);
            gate = Some(held).filter(|_| !hold.is_zero());
            if control { tensor.with_stream(gates.no_stream()) } else { tensor }
        };
        let source = source.map(|it| view(&gated(from, it, &sent)));
        let out = out.map(|it| gated(to, it, &blank(len)));

        let worker = side.worker.clone();
        let (published, source) = if way == Way::Fetch { (source, None) } else { (None, source) };
        let publication = published.map(|it| worker.publish(&name, it).unwrap());
        let delivery = source.map(|it| worker.send(peer, &name, it).unwrap());
        side.barrier("offered");
        let mut receive = out.as_ref().map(|out| match way {
            Way::Fetch => worker.fetch(peer, &name).out(out).start().unwrap(),
            _ => worker.recv(peer, &name).out(view(out)).start().unwrap(),
        });
        let early = receive.as_mut().and_then(|it| it.wait_for(hold));
        side.barrier("held");
        drop(gate);
        early.or_else(|| receive.map(|it| it.wait())).transpose().unwrap();
        delivery.map(|it| it.wait()).transpose().unwrap();
        side.device.synchronize(2);

        let is_right = out.is_none_or(|out| {
            let landed = if to == Memory::Host { out } else { side.device.download(&out) };
            *landed.read::<u8>().unwrap() == *sent.read::<u8>().unwrap()
        });
        side.send_line(&is_right.to_string());
        let is_right = side.recv_line() == "true" && is_right;
        publication.map(|it| it.withdraw(None).wait()).transpose().unwrap();
        is_right
    }
}

/// The pages of a tensor of bytes, last first.
fn backwards(all: &Tensor) -> Tensor {
    let count = all.nbytes() / PAGE;
    let rows = Tensor::from_buffer(all.buffer().clone(), DType::U8, &[count, PAGE]).unwrap();
    let rows = all.stream().into_iter().fold(rows, Tensor::with_stream);
    rows.pages(0, (0..count).rev()).unwrap()
}
