//! Tensors of byte strings.
//!
//! The buffer holds where each string ends, as little-endian `u64`s, and then the strings back to
//! back. So they move like any other bytes, and are checked when they are read.

use super::{
    Buffer, Tensor,
    dtype::element_count,
    layout::{Layout, Plan},
};
use crate::{Code, DType, Error, Index, Result};

const END: usize = size_of::<u64>();

/// The bytes that the table of a tensor of this shape takes.
pub(crate) fn table_len(shape: &[usize]) -> Result<usize> {
    element_count(shape)
        .and_then(|count| count.checked_mul(END))
        .ok_or_else(|| Error::invalid(format!("bytes{shape:?} is too large")))
}

/// The strings of a tensor. Each is checked only when it is read.
struct Strings<'a> {
    ends: &'a [[u8; END]],
    text: &'a [u8],
}

fn corrupt() -> Error {
    Error::new(Code::DataLoss, "the tensor's table of strings is corrupt")
}

impl<'a> Strings<'a> {
    fn of(tensor: &Tensor, bytes: &'a [u8]) -> Result<Self> {
        if tensor.dtype() != DType::Bytes {
            return Err(Error::invalid(format!("the tensor holds {}, not bytes", tensor.dtype())));
        }
        let (table, text) =
            bytes.split_at_checked(table_len(tensor.shape())?).ok_or_else(corrupt)?;
        Ok(Self { ends: table.as_chunks().0, text })
    }

    fn get(&self, number: usize) -> Result<&'a [u8]> {
        let end = |number: usize| u64::from_le_bytes(self.ends[number]) as usize;
        self.text.get(number.checked_sub(1).map_or(0, end)..end(number)).ok_or_else(corrupt)
    }
}

impl Tensor {
    /// A tensor of byte strings, given in row-major order.
    ///
    /// # Errors
    /// `InvalidArgument` if their number does not fit `shape`.
    pub fn from_strings<S: AsRef<[u8]>>(shape: &[usize], strings: &[S]) -> Result<Self> {
        let table = table_len(shape)?;
        if table / END != strings.len() {
            return Err(Error::invalid(format!("{} strings for shape {shape:?}", strings.len())));
        }
        let text: usize = strings.iter().map(|string| string.as_ref().len()).sum();
        let tensor = Self::packed_strings(Buffer::zeroed(table + text)?, shape);
        let mut bytes = tensor.write::<u8>()?;
        let mut end = 0;
        for (number, string) in strings.iter().map(S::as_ref).enumerate() {
            bytes[table + end..][..string.len()].copy_from_slice(string);
            end += string.len();
            bytes[number * END..][..END].copy_from_slice(&(end as u64).to_le_bytes());
        }
        drop(bytes);
        Ok(tensor)
    }

    /// Copies out the byte strings, in row-major order.
    ///
    /// # Errors
    /// `InvalidArgument` for another dtype, and `DataLoss` if the bytes do not hold such strings.
    pub fn to_strings(&self) -> Result<Vec<Vec<u8>>> {
        let bytes = self.read::<u8>()?;
        let strings = Strings::of(self, &bytes)?;
        (0..strings.ends.len()).map(|number| strings.get(number).map(<[u8]>::to_vec)).collect()
    }

    /// How many strings `indices` choose.
    pub(crate) fn count_selected(&self, indices: &[Index]) -> Result<usize> {
        Ok(table_len(&Layout::dense(self.shape()).select(indices)?.shape())? / END)
    }

    /// Strings have no strides, so selecting from them copies. The bytes come out of `budget`.
    pub(crate) fn select_strings(&self, indices: &[Index], budget: &mut usize) -> Result<Self> {
        let mut spend = |bytes: usize| {
            let error =
                || Error::new(Code::ResourceExhausted, "the selection repeats too many strings");
            budget.checked_sub(bytes).map(|left| *budget = left).ok_or_else(error)
        };
        let bytes = self.read::<u8>()?;
        let all = Strings::of(self, &bytes)?;
        let layout = Layout::dense(self.shape()).select(indices)?;
        let (shape, mut chosen) = (layout.shape(), Vec::new());
        let table = table_len(&shape)?;
        spend(table)?;
        if table > 0 {
            // With one byte for each element, the runs of the view are the numbers of its strings.
            for number in Plan::new(&layout, 8, all.ends.len())?.runs(0..table / END).flatten() {
                let string = all.get(number)?;
                spend(string.len())?;
                chosen.push(string);
            }
        }
        Self::from_strings(&shape, &chosen)
    }
}

/// What selecting strings may copy beyond the size of what it selects from, by repeating them.
pub(crate) const REPEAT_BUDGET: usize = 64 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_reads_only_the_strings_that_it_chooses() {
        let strings = Tensor::from_strings(&[2, 3], &["a", "", "bc", "d", "ef", "g"]).unwrap();
        strings.write::<u8>().unwrap()[..END].fill(0xff);
        let chosen = |indices: &[Index]| strings.select(indices)?.to_strings();
        let backwards = Index::Slice { start: None, stop: None, step: -2 };
        assert_eq!(chosen(&[(..).into(), 2.into()]).unwrap(), [&b"bc"[..], b"g"]);
        assert_eq!(chosen(&[1.into(), backwards]).unwrap(), [b"g", b"d"]);
        assert_eq!(chosen(&[1.into(), vec![1, 1].into()]).unwrap(), [b"ef", b"ef"]);
        assert_eq!(chosen(&[1.into(), 0.into()]).unwrap(), [b"d"]);
        assert!(chosen(&[(0..0).into()]).unwrap().is_empty());
        assert_eq!(chosen(&[0.into()]).unwrap_err().code(), Code::DataLoss);
    }
}
