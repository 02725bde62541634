//! The one error type.

use std::{fmt, io, sync::Arc};

use crate::WorkerName;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        /// What kind of failure an [`Error`] is. Names and numbers are TensorFlow's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Code { $($(#[$doc])* $name = $number,)* }

        impl Code {
            /// The code with this number, or [`Code::Unknown`].
            pub fn from_number(number: u32) -> Self {
                match number { $($number => Self::$name,)* _ => Self::Unknown }
            }
        }
    };
}

codes! {
    /// The operation was cancelled, or its worker closed.
    Cancelled = 1,
    /// A failure that fits no other code.
    Unknown = 2,
    /// The call is wrong whatever the state of the worker.
    InvalidArgument = 3,
    /// The operation's deadline passed.
    DeadlineExceeded = 4,
    /// The version, member or file does not exist.
    NotFound = 5,
    /// The version, name or address is taken.
    AlreadyExists = 6,
    /// The operating system refused.
    PermissionDenied = 7,
    /// A limit was reached.
    ResourceExhausted = 8,
    /// The call would be right in another state or configuration.
    FailedPrecondition = 9,
    /// The step was aborted or ended, or the key names another incarnation.
    Aborted = 10,
    /// A position lies past the end.
    OutOfRange = 11,
    /// The backend does not offer this.
    Unimplemented = 12,
    /// An invariant was broken, here or in a peer.
    Internal = 13,
    /// The peer, link or transport cannot be reached.
    Unavailable = 14,
    /// Data is corrupt or incomplete.
    DataLoss = 15,
    /// The two sides do not hold the same secret.
    Unauthenticated = 16,
}

/// What a failed delivery knows about its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// No receive has taken the value, and none will. Sending it again is safe.
    NotDelivered,
    /// The peer stopped answering while it held the whole value.
    Unknown,
}

/// A code, a cause and, where they are known, the peer, the key and the remedy. Cheap to clone.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    code: Code,
    message: String,
    peer: Option<WorkerName>,
    key: Option<String>,
    remedy: Option<String>,
    fate: Option<Fate>,
    secondary: bool,
}

impl Error {
    /// An error with this code and cause.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            code,
            message: message.into(),
            peer: None,
            key: None,
            remedy: None,
            fate: None,
            secondary: false,
        }))
    }

    /// An [`InvalidArgument`](Code::InvalidArgument) error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// An [`Unavailable`](Code::Unavailable) error.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Code::Unavailable, message)
    }

    /// A failure of the operating system, met while `doing` something.
    pub fn io(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        use io::ErrorKind as Kind;
        let cause = cause.into();
        let code = match (cause.kind(), cause.raw_os_error()) {
            (Kind::NotFound, _) => Code::NotFound,
            (Kind::PermissionDenied | Kind::ReadOnlyFilesystem, _) => Code::PermissionDenied,
            (Kind::AddrInUse | Kind::AlreadyExists, _) => Code::AlreadyExists,
            (Kind::IsADirectory | Kind::NotADirectory, _) | (_, Some(libc::EFAULT)) => {
                Code::InvalidArgument
            }
            (Kind::OutOfMemory | Kind::StorageFull | Kind::QuotaExceeded, _)
            | (_, Some(libc::EMFILE | libc::ENFILE | libc::EFBIG)) => Code::ResourceExhausted,
            _ => Code::Unavailable,
        };
        Self::new(code, format!("{doing}: {cause}"))
    }

    pub(crate) fn limit(what: impl fmt::Display, setting: &str, limit: impl fmt::Display) -> Self {
        Self::new(Code::ResourceExhausted, format!("{what} is over the limit of {limit}"))
            .with_remedy(format!("raise the `{setting}` setting"))
    }

    /// Bytes from a peer that no correct peer sends.
    pub fn protocol(what: impl fmt::Display) -> Self {
        Self::new(Code::Internal, format!("the peer broke the protocol: {what}"))
    }

    /// Adds what the user can do about it.
    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        self.edit(|details| details.remedy = Some(remedy.into()))
    }

    /// Puts `context` before the cause.
    pub fn context(self, context: impl fmt::Display) -> Self {
        self.edit(|details| details.message = format!("{context}: {}", details.message))
    }

    pub(crate) fn with_code(self, code: Code) -> Self {
        self.edit(|details| details.code = code)
    }

    /// Names the peer that the operation needed.
    pub fn with_peer(self, peer: &WorkerName) -> Self {
        self.edit(|details| details.peer = Some(peer.clone()))
    }

    pub(crate) fn with_key(self, key: String) -> Self {
        self.edit(|details| details.key = Some(key))
    }

    pub(crate) fn with_fate(self, fate: Fate) -> Self {
        self.edit(|details| details.fate = Some(fate))
    }

    pub(crate) fn with_secondary(self, secondary: bool) -> Self {
        self.edit(|details| details.secondary = secondary)
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// The kind of failure.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// The cause, without the peer, key and remedy.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The peer that the operation needed.
    pub fn peer(&self) -> Option<&WorkerName> {
        self.0.peer.as_ref()
    }

    /// The operation's key, as text for people.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// What the user can do about it.
    pub fn remedy(&self) -> Option<&str> {
        self.0.remedy.as_deref()
    }

    /// Whether a transport that fails to connect with this error is tried again.
    pub fn may_pass(&self) -> bool {
        matches!(self.code(), Code::Unavailable | Code::ResourceExhausted)
    }

    /// For a failed delivery, what became of the value.
    pub fn fate(&self) -> Option<Fate> {
        self.0.fate
    }

    /// Whether this only echoes a step's `Cancelled` or `Aborted` status. Code that gathers the
    /// errors of a step should report one that is not secondary, if it has one.
    pub fn is_secondary(&self) -> bool {
        self.0.secondary
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.code(), self.message())?;
        let peer = self.peer().map(|peer| format!("peer {peer}"));
        let key = self.key().map(|key| format!("key {key}"));
        let fate = self.fate().map(|fate| match fate {
            Fate::NotDelivered => "not delivered".to_owned(),
            Fate::Unknown => "delivery unknown".to_owned(),
        });
        let context: Vec<_> = [peer, key, fate].into_iter().flatten().collect();
        if !context.is_empty() {
            write!(f, " ({})", context.join(", "))?;
        }
        self.remedy().map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
