//! The `far` workload, on an emulated wide-area link: two new network namespaces, each with a TUN
//! device whose packets we delay.
//!
//! A proxy that terminated TCP would acknowledge at once, and hide what the windows allow.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read, Write},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use rustix::thread::{UnshareFlags, unshare_unsafe};
use transport_core::{Code, Error, Result, Worker, block_on};

use super::multiprocess::Setup;
use crate::{
    WorkerOptions,
    batch::Batch,
    timing::{percentile, time},
    usage::MIB,
};

/// Each way.
const DELAY: Duration = Duration::from_millis(20);
/// One Gbit/s, headers included.
const BYTES_PER_SECOND: f64 = 125e6;
const MTU: usize = 1500;
/// A packet that would be queued for longer than this is dropped.
const QUEUE: Duration = Duration::from_millis(40);
const POLL_INTERVAL: Duration = Duration::from_micros(200);
const DEVICE: &str = "far";

impl Setup<'_> {
    /// The percentage of the link's rate at which tensors of 256 MiB are delivered, one at a time.
    pub(super) fn wan(self, seconds: Duration) -> Result<[f64; 1]> {
        let (sender_device, sender) = self.host("near", "192.0.2.1")?;
        let (receiver_device, receiver) = self.host("far", "192.0.2.2")?;
        let (src, dst) = (Batch::new(&[256 * MIB], true)?, Batch::new(&[256 * MIB], false)?);
        let least = src.nbytes() as f64 / BYTES_PER_SECOND;
        let deliver = || {
            let delivery = sender.send("far", "bulk", src.value()?)?;
            receiver.recv("near", "bulk").out(dst.value()?).wait()?;
            delivery.wait()
        };
        let measure = || {
            sender.add_peer("far", receiver.address())?;
            deliver()?;
            dst.clear()?;
            time((seconds.as_secs_f64() / least).ceil() as usize, deliver)
        };
        let stop = AtomicBool::new(false);
        let samples = thread::scope(|scope| {
            scope.spawn(|| forward(&sender_device, &receiver_device, &stop));
            scope.spawn(|| forward(&receiver_device, &sender_device, &stop));
            let samples = measure();
            [&sender, &receiver].into_iter().for_each(|worker| _ = block_on(worker.close(None)));
            stop.store(true, Relaxed);
            samples
        });
        let typical = percentile(&mut samples?, 50);
        if src.checksums()? != dst.checksums()? {
            return Err(Error::new(Code::DataLoss, "what was received differs from what was sent"));
        }
        Ok([100.0 * least / typical])
    }

    /// A worker in a new namespace, and the only device there. Its threads inherit the namespace.
    fn host(self, name: &str, address: &str) -> Result<(File, Worker)> {
        let enter = || {
            let device = isolate(address).map_err(|cause| {
                let error = Error::io("cannot make a namespace with a TUN device", cause);
                error.with_remedy(
                    "install iproute2, and run as root or in `unshare --map-root-user`",
                )
            })?;
            let options = WorkerOptions {
                listen: Some(format!("{address}:0")),
                insecure: true,
                ..WorkerOptions::new(name, self.label, self.encrypt)
            };
            Ok((device, self.context.environment.start_worker(options)?))
        };
        thread::scope(|scope| scope.spawn(enter).join().expect("it does not panic"))
    }
}

/// Moves this thread to a new network, whose one device has this address.
fn isolate(address: &str) -> io::Result<File> {
    // SAFETY: only unsharing the table of descriptors is unsafe.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    let mut options = File::options();
    let device =
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    // SAFETY: all zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(DEVICE.bytes()).for_each(|(to, from)| *to = from as _);
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
    // SAFETY: the call takes an `ifreq`, which it may write.
    if unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    let script = format!(
        "PATH=$PATH:/usr/sbin:/sbin; ip address add {address}/24 dev {DEVICE} &&
        ip link set {DEVICE} mtu {MTU} txqueuelen 10000 up"
    );
    let status = Command::new("sh").args(["-c", &script]).status()?;
    if status.success() { Ok(device) } else { Err(io::Error::other(format!("`ip`: {status}"))) }
}

/// Forwards packets, at the link's rate and after its delay, until `stop` is set.
fn forward(mut from: &File, mut to: &File, stop: &AtomicBool) {
    let (mut in_flight, mut free_at) = (VecDeque::new(), Instant::now());
    let mut packet = [0; MTU];
    while !stop.load(Relaxed) {
        let now = Instant::now();
        for _ in 0..256 {
            let Ok(len) = from.read(&mut packet) else { break };
            if free_at < now + QUEUE {
                free_at = free_at.max(now) + Duration::from_secs_f64(len as f64 / BYTES_PER_SECOND);
                in_flight.push_back((free_at + DELAY, packet[..len].to_vec()));
            }
        }
        while let Some((due, packet)) = in_flight.front()
            && *due <= now
        {
            // A packet that the kernel refuses is lost, as on any link.
            let _ = to.write(packet);
            in_flight.pop_front();
        }
        thread::sleep(POLL_INTERVAL.saturating_sub(now.elapsed()));
    }
}
