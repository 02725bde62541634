//! Converting errors and bytes at the boundary, for both of its sides.

use std::any::Any;

use transport_core::{Code, Error, Result};

use crate::abi::{TL_OK, TL_TEXT_SIZE, tl_bytes, tl_link, tl_status, tl_text};

/// Bounds the arrays that describe a region.
pub(crate) const MAX_RUNS: usize = 1 << 16;

impl tl_text {
    pub(crate) const EMPTY: Self = Self { text: [0; TL_TEXT_SIZE] };

    /// As much of `text` as fits.
    pub(crate) fn of(text: &str) -> Self {
        let mut buffer = Self::EMPTY;
        buffer.text[..TL_TEXT_SIZE - 1]
            .iter_mut()
            .zip(text.bytes())
            .for_each(|(to, byte)| *to = byte as _);
        buffer
    }

    pub(crate) fn read(&self) -> String {
        let bytes =
            self.text.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
        String::from_utf8_lossy(&Vec::from_iter(bytes)).into_owned()
    }
}

impl tl_link {
    /// As the host hands it to `connect`.
    pub(crate) const EMPTY: Self = Self {
        size: size_of::<Self>() as u32,
        bulk: 0,
        handle: std::ptr::null_mut(),
        event_fd: -1,
        detail: tl_text::EMPTY,
        max_runs: 0,
        max_staged: 0,
        flags: 0,
        readable_fd: 0,
    };
}

impl tl_bytes {
    pub(crate) const EMPTY: Self = Self::of(&[]);

    pub(crate) const fn of(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr(), len: bytes.len() as u64 }
    }

    /// # Safety
    /// The bytes must stay valid and unchanged for `'a`.
    pub(crate) unsafe fn get<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice(self.data, self.len) }
    }

    /// # Safety
    /// The bytes must be valid.
    pub(crate) unsafe fn text(self) -> String {
        // SAFETY: the caller's promise.
        String::from_utf8_lossy(unsafe { self.get() }).into_owned()
    }
}

/// # Safety
/// Unless it is null, `first` must point to `count` items that stay valid and unchanged for `'a`.
pub(crate) unsafe fn slice<'a, T>(first: *const T, count: u64) -> &'a [T] {
    // SAFETY: the caller's promise.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, count as usize) } }
}

pub(crate) fn to_error(status: tl_status, message: String) -> Error {
    let message =
        if message.is_empty() { format!("the plugin returned status {status}") } else { message };
    Error::new(Code::from_number(status as u32), message)
}

/// Calls a function that takes a buffer for its error.
pub(crate) fn checked(call: impl FnOnce(*mut tl_text) -> tl_status) -> Result<()> {
    let mut text = tl_text::EMPTY;
    match call(&raw mut text) {
        TL_OK => Ok(()),
        status => Err(to_error(status, text.read())),
    }
}

pub(crate) fn describe(error: &Error) -> String {
    error
        .remedy()
        .map_or(error.message().to_owned(), |remedy| format!("{}; {remedy}", error.message()))
}

/// Runs the body of a function that the other side calls. No panic gets out.
///
/// # Safety
/// `error` must be valid for writes.
pub(crate) unsafe fn answer(
    error: *mut tl_text,
    body: impl FnOnce() -> Result<tl_status>,
) -> tl_status {
    catching(body).flatten().unwrap_or_else(|failure| {
        // SAFETY: the caller's promise.
        unsafe { error.write(tl_text::of(&describe(&failure))) };
        failure.code() as tl_status
    })
}

pub(crate) fn catching<T>(body: impl FnOnce() -> T) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).map_err(panicked)
}

pub(crate) fn panicked(panic: Box<dyn Any + Send>) -> Error {
    let text = panic.downcast::<String>().map(|text| *text);
    let text = text.or_else(|panic| panic.downcast::<&str>().map(|text| (*text).to_owned()));
    let text = text.unwrap_or_else(|other| {
        // Dropping it could panic again, and end a task that has yet to wait for its fence.
        std::mem::forget(other);
        "no message".to_owned()
    });
    Error::new(Code::Internal, format!("the plugin panicked: {text}"))
}
