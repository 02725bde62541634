//! Waiting for the work on a framework's stream.
//!
//! One thread for each device polls the events that are being waited for. A callback in the stream
//! would need no polling, but would stall the framework's later kernels until it had run.

use std::{
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use cudarc::driver::sys::{CUresult, CUstream};
use tokio::sync::oneshot;
use transport_core::{Code, Completion, Error, Result, Stream};

use crate::{
    context::{Context, Event},
    driver::{self, output},
    thread::{Thread, lost},
};

/// The pause between two polls is the age of the youngest wait divided by this, within these bounds.
const PAUSE_DIVISOR: u32 = 16;
const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

type Watch = (Event, oneshot::Sender<Result<()>>);

#[derive(Default)]
pub(crate) struct Marks(Arc<Thread<Watch>>);

impl Marks {
    pub(crate) fn mark(&self, context: &Arc<Context>, stream: Stream) -> Result<Completion> {
        let (_current, event) = (context.enter()?, Event::new(context)?);
        refuse_capturing(stream)?;
        // SAFETY: whoever gave the tensor its stream has it live now.
        unsafe { event.record(raw(stream)) }?;
        let thread = self.0.clone();
        Ok(Box::pin(async move {
            if event.has_passed()? {
                return Ok(());
            }
            let (passed, outcome) = oneshot::channel();
            thread.sender(watch)?.send((event, passed)).map_err(lost)?;
            outcome.await.map_err(lost)?
        }))
    }
}

/// Whether `stream` is of this device, and has work queued. It makes no context.
pub(crate) fn is_busy(context: &Context, stream: Stream) -> Result<bool> {
    // SAFETY: whoever gave the tensor its stream has it live now.
    if !unsafe { context.has_stream(raw(stream)) }? {
        return Ok(false);
    }
    let _current = context.enter()?;
    refuse_capturing(stream)?;
    // SAFETY: as above.
    match unsafe { driver::cuStreamQuery(raw(stream)) } {
        Err(failure) if failure.is(CUresult::CUDA_ERROR_NOT_READY) => Ok(true),
        idle => Ok(idle.map(|()| false)?),
    }
}

fn raw(stream: Stream) -> CUstream {
    std::ptr::with_exposed_provenance_mut(stream.as_raw() as usize)
}

/// An event in a capture never passes, and a query would invalidate the capture.
fn refuse_capturing(stream: Stream) -> Result<()> {
    // SAFETY: whoever gave the tensor its stream has it live now, and the status is one number.
    if output::<u32>(|it| unsafe { driver::cuStreamIsCapturing(raw(stream), it.cast()) })? != 0 {
        let error = Error::new(Code::FailedPrecondition, "the stream is capturing a graph");
        return Err(error.with_remedy("start transfers outside the capture"));
    }
    Ok(())
}

fn watch(requests: Receiver<Watch>) {
    let (mut watched, mut youngest) = (Vec::<Watch>::new(), Instant::now());
    loop {
        let pause = (youngest.elapsed() / PAUSE_DIVISOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let request = match watched.is_empty() {
            true => requests.recv().map_err(RecvTimeoutError::from),
            false => requests.recv_timeout(pause),
        };
        match request {
            Ok(request) => {
                watched.extend([request].into_iter().chain(requests.try_iter()));
                youngest = Instant::now();
            }
            Err(RecvTimeoutError::Timeout) => {}
            // Each waiting future holds a sender, so none is left.
            Err(RecvTimeoutError::Disconnected) => return,
        }
        for (event, passed) in std::mem::take(&mut watched) {
            match event.has_passed() {
                Ok(false) if !passed.is_closed() => watched.push((event, passed)),
                outcome => _ = passed.send(outcome.map(drop).map_err(Error::from)),
            }
        }
    }
}
