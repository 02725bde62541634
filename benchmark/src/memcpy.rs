//! The baseline for shared memory: a plain copy.

use transport_core::Result;

use crate::batch::Batch;

/// `memcpy` of one batch to another within this process, half of each tensor on each of two threads.
pub(crate) fn copy_on_two_threads(from: &Batch, to: &Batch) -> Result<()> {
    let sources =
        from.tensors.iter().map(|tensor| tensor.read::<u8>()).collect::<Result<Vec<_>>>()?;
    let mut targets =
        to.tensors.iter().map(|tensor| tensor.write::<u8>()).collect::<Result<Vec<_>>>()?;
    let halves = sources.iter().zip(&mut targets).map(|(source, target)| {
        let (source, target) =
            (source.split_at(source.len() / 2), target.split_at_mut(source.len() / 2));
        ((source.0, target.0), (source.1, target.1))
    });
    let (first, second): (Vec<_>, Vec<_>) = halves.unzip();
    let copy = |pairs: Vec<(&[u8], &mut [u8])>| {
        pairs.into_iter().for_each(|(from, to)| to.copy_from_slice(from))
    };
    std::thread::scope(|scope| {
        scope.spawn(|| copy(first));
        copy(second);
    });
    Ok(())
}
