//! Progress bars. They go to standard error, and only if that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// For so many bytes.
pub(super) fn bar(len: u64) -> ProgressBar {
    let figures = "{decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
    styled(ProgressBar::new(len), &format!("{{msg}} {{wide_bar}} {figures}"))
}

/// For bytes that have been sent, with no end.
pub(super) fn counter() -> ProgressBar {
    styled(ProgressBar::no_length(), "{msg}: {decimal_bytes} sent, {decimal_bytes_per_sec}")
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("it is one of the above");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
