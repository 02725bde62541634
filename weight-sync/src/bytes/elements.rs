//! The elements of a list of views, as one flat array that can be read and written as another type.

use std::ops::Range;

use transport_core::{
    Bundle, Code, DType, DeviceId, Region, Result, Tensor, Worker, transport::spread,
};
use twox_hash::XxHash3_128;

use super::{cast::cast, width};

/// Elements that are read at a time. They stay in the cache while they are worked on.
const BLOCK: usize = 8192;
/// Elements that a thread casts before it yields.
const STEP: usize = 64 * BLOCK;
/// Elements that are cast at a time on the host for a device.
const STAGED: usize = 4 * STEP;

/// The 128-bit XXH3 of some bytes. It tells apart whatever differs by accident.
pub type Digest = u128;

/// The digest that chunks are checked by.
pub fn digest_of(bytes: &[u8]) -> Digest {
    XxHash3_128::oneshot(bytes)
}

#[derive(Clone)]
pub struct Elements {
    region: Region,
    dtype: DType,
}

/// Room for some elements, in two types.
#[derive(Default)]
pub struct Block {
    own: Vec<u8>,
    cast: Vec<u8>,
}

impl Elements {
    pub fn source(views: Vec<Tensor>, dtype: DType) -> Result<Self> {
        Ok(Self { region: Region::source(Bundle::list(views))?, dtype })
    }

    pub fn destination(views: Vec<Tensor>, dtype: DType) -> Result<Self> {
        Ok(Self { region: Region::destination(Bundle::list(views))?, dtype })
    }

    /// `count` elements in new host memory, and their bytes.
    pub fn scratch(worker: &Worker, count: usize, dtype: DType) -> Result<(Self, Tensor)> {
        let len = count * width(dtype);
        let buffer = worker.allocate(&DeviceId::CPU, len, Default::default())?;
        let bytes = Tensor::from_buffer(buffer, DType::U8, &[len])?;
        Ok((Self { region: Region::destination(&bytes)?, dtype }, bytes))
    }

    pub fn count(&self) -> usize {
        self.region.len() / width(self.dtype)
    }

    pub fn is_on_host(&self) -> bool {
        self.region.is_host()
    }

    fn slice(&self, range: Range<usize>) -> Self {
        let width = width(self.dtype);
        Self { region: self.region.slice(range.start * width..range.end * width), ..*self }
    }

    /// These elements if they are on the host, and otherwise a copy there.
    pub async fn on_host(&self, worker: &Worker) -> Result<Self> {
        if self.is_on_host() {
            return Ok(self.clone());
        }
        let (copy, _) = Self::scratch(worker, self.count(), self.dtype)?;
        worker.copy(self.region.clone(), copy.region.clone()).await.map(|()| copy)
    }

    /// Copies them to `dst`, which has as many, and casts them if its type is another.
    pub async fn copy_to(&self, worker: &Worker, dst: &Self) -> Result<()> {
        if self.dtype == dst.dtype {
            return worker.copy(self.region.clone(), dst.region.clone()).await;
        }
        let mut at = 0;
        while at < self.count() {
            let [src, dst] = [self, dst].map(|it| it.slice(at..it.count()));
            let count = src.count_on_first_device().min(dst.count_on_first_device());
            src.slice(0..count).cast_anywhere(worker, &dst.slice(0..count)).await?;
            at += count;
        }
        Ok(())
    }

    /// An element that lies on two counts too.
    fn count_on_first_device(&self) -> usize {
        self.region.first_device().map_or(0, |(_, len)| len.div_ceil(width(self.dtype)))
    }

    /// Casts on a device if either side is on one that can, and otherwise on the host.
    async fn cast_anywhere(&self, worker: &Worker, dst: &Self) -> Result<()> {
        if self.is_on_host() && dst.is_on_host() {
            return self.cast_to(dst).await;
        }
        match worker.cast((self.region.clone(), self.dtype), (dst.region.clone(), dst.dtype)).await
        {
            Err(error) if error.code() == Code::Unimplemented => {}
            done => return done,
        }
        for range in steps(self.count(), STAGED) {
            let (src, dst) = (self.slice(range.clone()).on_host(worker).await?, dst.slice(range));
            if dst.is_on_host() {
                src.cast_to(&dst).await?;
            } else {
                let (staged, _) = Self::scratch(worker, dst.count(), dst.dtype)?;
                src.cast_to(&staged).await?;
                worker.copy(staged.region, dst.region).await?;
            }
        }
        Ok(())
    }

    async fn cast_to(&self, dst: &Self) -> Result<()> {
        let (src, dst) = (self.clone(), dst.clone());
        spread(src.count(), STEP, move |range| {
            let (src, dst, mut block) =
                (src.slice(range.clone()), dst.slice(range), Block::default());
            for range in src.blocks() {
                dst.slice(range.clone()).region.copy_from(src.read(range, dst.dtype, &mut block));
            }
            Ok(())
        })
        .await
    }

    /// The digest of their bytes, as elements of type `wire`.
    pub async fn digest(&self, worker: &Worker, wire: DType) -> Result<Digest> {
        let (host, mut block) = (self.on_host(worker).await?, Block::default());
        let mut hasher = XxHash3_128::new();
        host.blocks().for_each(|range| hasher.write(host.read(range, wire, &mut block)));
        Ok(hasher.finish_128())
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        steps(self.count(), BLOCK)
    }

    /// Some elements in host memory, as `dtype`.
    pub(super) fn read<'a>(
        &self,
        range: Range<usize>,
        dtype: DType,
        block: &'a mut Block,
    ) -> &'a mut [u8] {
        block.own.resize(range.len() * width(self.dtype), 0);
        self.slice(range.clone()).region.copy_to(&mut block.own);
        if dtype == self.dtype {
            return &mut block.own;
        }
        block.cast.resize(range.len() * width(dtype), 0);
        cast((&block.own, self.dtype), (&mut block.cast, dtype));
        &mut block.cast
    }

    /// Writes back what [`read`](Self::read) has returned for the same arguments.
    pub(super) fn write_back(&self, range: Range<usize>, dtype: DType, block: &mut Block) {
        if dtype != self.dtype {
            cast((&block.cast, dtype), (&mut block.own, self.dtype));
        }
        self.slice(range).region.copy_from(&block.own);
    }
}

fn steps(count: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(step).map(move |start| start..count.min(start + step))
}
