//! Single loads and stores of memory that may be changing, at any alignment.
//!
//! As with [`copy_racy`](crate::tensor::copy_racy), the compiler can assume nothing about the
//! bytes: each access is assembly on x86-64, and volatile elsewhere. No kernel looks at what it
//! moves.

#[cfg(target_arch = "x86_64")]
use std::arch::{asm, x86_64 as arch};

pub(super) const CACHE_LINE: usize = 64;

/// Copies `N` bytes, where `N` is 1, 2, 4, 8 or 16.
///
/// # Safety
/// `from` must be valid for reads of `N` bytes and `to` for writes.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) unsafe fn move_bytes<const N: usize>(from: *const u8, to: *mut u8) {
    macro_rules! through {
        ($class:ident, $load:literal, $store:literal) => {
            asm!($load, $store, from = in(reg) from, to = in(reg) to, it = out($class) _,
                options(nostack, preserves_flags))
        };
    }
    // SAFETY: each pair reads `N` bytes at `from` and writes `N` at `to`, on any x86-64 processor.
    unsafe {
        match N {
            1 => through!(reg, "movzx {it:e}, byte ptr [{from}]", "mov [{to}], {it:l}"),
            2 => through!(reg, "movzx {it:e}, word ptr [{from}]", "mov [{to}], {it:x}"),
            4 => through!(reg, "mov {it:e}, [{from}]", "mov [{to}], {it:e}"),
            8 => through!(reg, "mov {it}, [{from}]", "mov [{to}], {it}"),
            16 => through!(xmm_reg, "movups {it}, [{from}]", "movups [{to}], {it}"),
            _ => unreachable!(),
        }
    }
}

/// Copies `N` bytes, where `N` is 1, 2, 4, 8 or 16.
///
/// # Safety
/// `from` must be valid for reads of `N` bytes and `to` for writes.
#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub(super) unsafe fn move_bytes<const N: usize>(from: *const u8, to: *mut u8) {
    #[repr(C, packed)]
    struct Unaligned<T>(T);
    macro_rules! through {
        ($word:ty) => {{
            let (from, to) = (from.cast::<$word>(), to.cast::<$word>());
            // An unaligned volatile access takes a detour over the stack.
            if from.is_aligned() && to.is_aligned() {
                to.write_volatile(from.read_volatile());
            } else {
                let word = from.cast::<Unaligned<$word>>().read_volatile();
                to.cast::<Unaligned<$word>>().write_volatile(word);
            }
        }};
    }
    // SAFETY: each word has `N` bytes, is aligned where it needs to be, and may hold any bits.
    unsafe {
        match N {
            1 => through!(u8),
            2 => through!(u16),
            4 => through!(u32),
            8 => through!(u64),
            16 => through!(u128),
            _ => unreachable!(),
        }
    }
}

/// The first `N` bytes of a vector, where `N` is 4, 8 or 16.
///
/// # Safety
/// `from` must be valid for reads of `N` bytes, and the processor must have AVX.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) unsafe fn load<const N: usize>(from: *const u8) -> arch::__m128i {
    let vector;
    macro_rules! with {
        ($load:literal) => {
            asm!($load, lateout(xmm_reg) vector, in(reg) from, options(nostack, preserves_flags, readonly))
        };
    }
    // SAFETY: the caller's promise, and each instruction reads `N` bytes.
    unsafe {
        match N {
            4 => with!("vmovd {}, dword ptr [{}]"),
            8 => with!("vmovq {}, qword ptr [{}]"),
            16 => with!("vmovdqu {}, [{}]"),
            _ => unreachable!(),
        }
    }
    vector
}

/// Stores the first `N` bytes of `vector`, where `N` is 4, 8 or 16.
///
/// # Safety
/// `to` must be valid for writes of `N` bytes, and the processor must have AVX.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) unsafe fn store<const N: usize>(to: *mut u8, vector: arch::__m128i) {
    macro_rules! with {
        ($store:literal) => {
            asm!($store, in(reg) to, in(xmm_reg) vector, options(nostack, preserves_flags))
        };
    }
    // SAFETY: the caller's promise, and each instruction writes `N` bytes.
    unsafe {
        match N {
            4 => with!("vmovd dword ptr [{}], {}"),
            8 => with!("vmovq qword ptr [{}], {}"),
            16 => with!("vmovdqu [{}], {}"),
            _ => unreachable!(),
        }
    }
}

/// Starts to load the cache lines of `len` bytes at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8, len: usize) {
    let mut line = address.map_addr(|it| it & !(CACHE_LINE - 1));
    while line < address.wrapping_add(len) {
        prefetch_line(line);
        line = line.wrapping_add(CACHE_LINE);
    }
}

#[inline(always)]
pub(super) fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and every x86-64 processor has it.
    unsafe {
        arch::_mm_prefetch(address.cast(), arch::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch cannot fault, and every AArch64 processor has it.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address,
            options(nostack, preserves_flags, readonly));
    }
    let _ = address;
}
