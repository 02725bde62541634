//! Copies whose stores bypass the cache, which saves reading the destination first.

/// Shorter runs are not worth the unaligned ends.
pub(crate) const MIN_LEN: usize = 2048;

/// Like [`std::ptr::copy`]. Call [`finish`] before the destination is read.
///
/// # Safety
/// `from` must be valid for reading `len` bytes, and `to` for writing them.
#[inline]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= MIN_LEN && from.addr().abs_diff(to.addr()) >= len && is_x86_feature_detected!("avx2")
    {
        // SAFETY: the caller's promise, and the three conditions above.
        return unsafe { copy_avx2(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy(from, to, len) }
}

/// Orders this thread's streaming stores before whatever it does next.
#[inline]
pub(crate) fn finish() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// # Safety
/// As [`copy`]; the two must not overlap, and `len` must be at least 64.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_avx2(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{
        __m256i, _MM_HINT_T0, _mm_prefetch, _mm256_loadu_si256, _mm256_stream_si256,
    };
    const BLOCK: usize = 4 * size_of::<__m256i>();

    let head = to.addr().wrapping_neg() % 64;
    let end = head + (len - head) / BLOCK * BLOCK;
    // SAFETY: every access lies within `len` bytes, and `to + head` is aligned for the stores.
    unsafe {
        std::ptr::copy_nonoverlapping(from, to, head);
        for at in (head..end).step_by(BLOCK) {
            let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
            // The processor's own prefetcher stops at the end of each 4 KiB page.
            _mm_prefetch(from.wrapping_byte_add(1024).cast(), _MM_HINT_T0);
            _mm_prefetch(from.wrapping_byte_add(1088).cast(), _MM_HINT_T0);
            let (a, b) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
            let (c, d) = (_mm256_loadu_si256(from.add(2)), _mm256_loadu_si256(from.add(3)));
            _mm256_stream_si256(to, a);
            _mm256_stream_si256(to.add(1), b);
            _mm256_stream_si256(to.add(2), c);
            _mm256_stream_si256(to.add(3), d);
        }
        std::ptr::copy_nonoverlapping(from.add(end), to.add(end), len - end);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_alignment_and_length_copies_exactly_its_bytes() {
        let source: Vec<u8> = (0..5000u32).map(|at| (at % 251) as u8 + 1).collect();
        for (skew, len) in
            (0..70).flat_map(|skew| [0, 2047, 2048, 2049, 4095 + skew].map(|len| (skew, len)))
        {
            let mut target = vec![0; 5000];
            // SAFETY: both vectors are longer than any offset plus length here.
            unsafe { super::copy(source.as_ptr().add(3), target.as_mut_ptr().add(skew), len) };
            super::finish();
            assert_eq!(target[skew..skew + len], source[3..3 + len]);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }
}
