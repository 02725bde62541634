//! Loops for kernels that are quick at any level of optimisation. In the build that tests use, a
//! range's `next` and `Ord::min` are calls, which cost several times what a kernel does.

/// `for $at in ($start..$end).step_by($step)`.
macro_rules! for_steps {
    ($at:ident in $start:expr, $end:expr, $step:expr, $body:block) => {{
        let (mut $at, end) = ($start, $end);
        while $at < end {
            $body
            $at += $step;
        }
    }};
}

/// `for $at in 0..$count`, written out, for a constant count of at most 16.
macro_rules! unrolled {
    ($at:ident in $count:expr, $body:block) => {
        unrolled!($at, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($at:ident, $count:expr, $body:block, $($index:literal)*) => {{
        $(if const { ($count) as i32 > $index } {
            let $at: usize = $index;
            $body
        })*
    }};
}

pub(super) use for_steps;
pub(super) use unrolled;

#[inline(always)]
pub(super) fn min(a: usize, b: usize) -> usize {
    if a < b { a } else { b }
}
