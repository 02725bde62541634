//! A worker's limits, applied to Python objects before they are converted.

use std::sync::{
    LazyLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use pyo3::{exceptions::PyOverflowError, prelude::*, types::PyString};
use tensorlane::{Code, Error, Settings};

use crate::error::Result;

/// The most of something, and the setting that says so.
#[derive(Clone, Copy)]
pub(crate) struct Limit {
    most: usize,
    setting: &'static str,
    what: &'static str,
}

impl Limit {
    #[inline]
    pub(crate) fn check(&self, amount: usize) -> Result<()> {
        if amount > self.most { Err(self.exceeded(amount).into()) } else { Ok(()) }
    }

    /// Adds `amount` to `total`, and checks that.
    #[inline]
    pub(crate) fn add(&self, total: &mut usize, amount: usize) -> Result<()> {
        *total = total.saturating_add(amount);
        self.check(*total)
    }

    #[cold]
    fn exceeded(&self, amount: usize) -> Error {
        let Self { most, setting, what } = self;
        let message = format!("{what}, {amount}, is over the limit of {most}");
        Error::new(Code::ResourceExhausted, message)
            .with_remedy(format!("raise the `{setting}` setting"))
    }

    /// Visits each item of `items`, and adds their number to `total`. What has a length is refused
    /// before its first item, and what has no end is refused at the limit.
    pub(crate) fn for_each<'py>(
        &self,
        total: &mut usize,
        items: &Bound<'py, PyAny>,
        mut visit: impl FnMut(Bound<'py, PyAny>) -> Result<()>,
    ) -> Result<()> {
        self.check(total.saturating_add(length(items).unwrap_or(0)))?;
        items.try_iter()?.try_for_each(|item| self.add(total, 1).and_then(|()| visit(item?)))
    }

    /// The text of `text`, whose length is checked before Python encodes it.
    #[inline]
    pub(crate) fn text<'a>(&self, text: &'a Bound<'_, PyString>) -> Result<&'a str> {
        self.check(text.len()?)?;
        let text = text.to_str()?;
        self.check(text.len()).map(|()| text)
    }
}

/// `len(object)`, if it has one.
pub(crate) fn length(object: &Bound<'_, PyAny>) -> Option<usize> {
    match object.len() {
        Ok(len) => Some(len),
        Err(error) => error.is_instance_of::<PyOverflowError>(object.py()).then_some(usize::MAX),
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) rank: Limit,
    pub(crate) name: Limit,
    pub(crate) depth: Limit,
    pub(crate) members: Limit,
    pub(crate) pages: Limit,
    pub(crate) entries: Limit,
    /// The bytes of all of a value's names and metadata, which its receiver has to hold.
    pub(crate) text: Limit,
    pub(crate) strings: Limit,
}

static DEFAULTS: LazyLock<Settings> = LazyLock::new(Settings::default);
// The highest that any worker has been given.
static RANK: AtomicUsize = AtomicUsize::new(0);
static PAGES: AtomicUsize = AtomicUsize::new(0);
static RECEIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

impl Limits {
    pub(crate) fn of_worker(settings: &Settings) -> Self {
        RANK.fetch_max(settings.max_rank, Relaxed);
        PAGES.fetch_max(settings.max_pages, Relaxed);
        RECEIVE_BYTES.fetch_max(settings.max_receive_bytes, Relaxed);
        Self::new(settings)
    }

    /// For a tensor that is made with no worker at hand: the defaults, or any worker's if higher.
    pub(crate) fn of_process() -> Self {
        let mut settings = DEFAULTS.clone();
        settings.max_rank = settings.max_rank.max(RANK.load(Relaxed));
        settings.max_pages = settings.max_pages.max(PAGES.load(Relaxed));
        settings.max_receive_bytes = settings.max_receive_bytes.max(RECEIVE_BYTES.load(Relaxed));
        Self::new(&settings)
    }

    fn new(it: &Settings) -> Self {
        let limit = |most, setting, what| Limit { most, setting, what };
        // It is the receiver's setting that counts, so a low one here says nothing.
        let text = it.max_unclaimed_bytes.max(DEFAULTS.max_unclaimed_bytes);
        Self {
            rank: limit(it.max_rank, "max_rank", "a tensor's rank"),
            name: limit(it.max_name_bytes, "max_name_bytes", "a name's length"),
            depth: limit(it.max_depth, "max_depth", "a bundle's depth"),
            members: limit(it.max_members, "max_members", "the number of members"),
            pages: limit(it.max_pages, "max_pages", "the number of pages"),
            entries: limit(it.max_members, "max_members", "the number of metadata entries"),
            text: limit(text, "max_unclaimed_bytes", "the size of the names and metadata"),
            strings: limit(it.max_receive_bytes, "max_receive_bytes", "the size of the strings"),
        }
    }
}

/// An empty vector with room for `len` items. A plain one would abort if memory is short.
pub(crate) fn room_for<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    match items.try_reserve_exact(len) {
        Ok(()) => Ok(items),
        Err(cause) => Err(Error::new(Code::ResourceExhausted, cause.to_string()).into()),
    }
}
