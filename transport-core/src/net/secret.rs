//! The shared secret, and the one rule by which Rust, Python and the command read it.

use std::{borrow::Cow, fmt, os::unix::ffi::OsStrExt};

use crate::{Error, Result, transport::trusted_variable};

const VARIABLE: &str = "TENSORLANE_SECRET";
const MIN_LEN: usize = 16;

/// The secret that a group of workers shares. Only a key derived from it is kept.
#[derive(Clone)]
#[doc(hidden)]
pub struct Secret(pub(super) [u8; 32]);

impl Secret {
    /// The secret with these bytes. Make them random: a recorded handshake lets guesses be tested.
    ///
    /// Text is the same secret however it was saved or read: in UTF-8 or UTF-16, with any line
    /// ends, and with any white space around it. Other bytes count as they are.
    ///
    /// # Errors
    /// `InvalidArgument` if fewer than 16 bytes count, or for text in another wide encoding.
    pub fn new(bytes: impl AsRef<[u8]>) -> Result<Self> {
        let bytes = bytes.as_ref();
        let counted = match text(bytes) {
            Some(text) => Cow::Owned(text.into_bytes()),
            None if is_wide_ascii(bytes) => {
                let why =
                    "the secret is UTF-32, or UTF-16 that is cut short or has no byte order mark";
                return Err(Error::invalid(why).with_remedy("save it as UTF-8"));
            }
            None => Cow::Borrowed(bytes),
        };
        let len = counted.len();
        if len < MIN_LEN {
            let aside = if len < bytes.len() { " of text" } else { "" };
            let why = format!("the secret has {len} bytes{aside}, not {MIN_LEN} or more");
            return Err(Error::invalid(why).with_remedy("make one with `openssl rand -hex 16`"));
        }
        Ok(Self(blake3::derive_key("tensorlane 1 handshake", &counted)))
    }

    /// The secret in `TENSORLANE_SECRET`, unless that is unset or empty, or the program is
    /// set-user-ID: whoever chooses the secret may fetch anything.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn from_environment() -> Result<Option<Self>> {
        let secret = trusted_variable(VARIABLE).map(|value| Self::new(value.as_bytes()));
        secret.transpose().map_err(|error| error.context(VARIABLE))
    }

    /// A key for another use, from which neither the secret nor the handshake's key follows.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// `bytes` without what editors and shells add, if they are text.
fn text(bytes: &[u8]) -> Option<String> {
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, []) = units.as_chunks() else { return None };
        char::decode_utf16(units.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
    };
    let text = match bytes {
        [0xff, 0xfe, units @ ..] => utf16(units, u16::from_le_bytes)?,
        [0xfe, 0xff, units @ ..] => utf16(units, u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).ok()?.to_owned(),
    };
    let text = text.trim_matches(|it: char| it.is_whitespace() || it == '\u{feff}');
    // Random bytes are now and then valid UTF-8, but then nearly always have a control character.
    let is_binary = text.contains(|it: char| it.is_control() && !it.is_whitespace());
    (!is_binary).then(|| text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Whether `bytes` are a secret's worth of ASCII text, with zeros between the characters.
fn is_wide_ascii(bytes: &[u8]) -> bool {
    let zeros = bytes.iter().filter(|&&byte| byte == 0).count();
    let mut rest = bytes.iter().filter(|byte| ![0, 0xfe, 0xff].contains(byte));
    let len = rest.clone().count();
    len >= MIN_LEN
        && zeros + 2 >= len
        && rest.all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "sixteen or more bytes\nin two lines, é";

    fn key(bytes: impl AsRef<[u8]>) -> [u8; 32] {
        Secret::new(bytes).unwrap().0
    }

    fn key_of_exactly(bytes: &[u8]) -> [u8; 32] {
        blake3::derive_key("tensorlane 1 handshake", bytes)
    }

    fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(unit).collect()
    }

    #[test]
    fn text_is_one_secret_however_it_was_saved() {
        let windows = format!("\u{feff}{}\r\n", TEXT.replace('\n', "\r\n"));
        for saved in [
            TEXT.into(),
            format!("{TEXT}\n").into(),
            format!("\n \t{TEXT}\u{a0} \n\n").into(),
            TEXT.replace('\n', "\r").into(),
            utf16(&windows, u16::to_le_bytes),
            utf16(&windows, u16::to_be_bytes),
            windows.into(),
        ] {
            assert_eq!(key(&saved), key_of_exactly(TEXT.as_bytes()), "{saved:?}");
        }
    }

    #[test]
    fn every_byte_of_a_binary_secret_counts() {
        let marked = b"\xff\xfe\x00\xd8 no surrogate\n\0";
        for bytes in [&b" \x80 random bytes\n"[..], b" \x01 random bytes\n", marked, &[0; 32]] {
            assert_eq!(key(bytes), key_of_exactly(bytes), "{bytes:?}");
        }
    }

    #[test]
    fn a_secret_that_cannot_be_used_is_refused_with_the_cause() {
        let ascii = "sixteen or more bytes\r\n";
        let utf32 =
            format!("\u{feff}{ascii}").chars().map(u32::from).flat_map(u32::to_le_bytes).collect();
        for (bytes, cause) in [
            (Vec::new(), "has 0 bytes"),
            (vec![b' '; 20], "has 0 bytes of text"),
            (b"fifteen bytes..\n".to_vec(), "has 15 bytes of text"),
            (utf16("\u{feff}ten bytes.", u16::to_le_bytes), "has 10 bytes of text"),
            (utf16(ascii, u16::to_le_bytes), "no byte order mark"),
            (utf32, "UTF-32"),
        ] {
            let error = Secret::new(&bytes).unwrap_err();
            assert!(error.message().contains(cause), "{error}");
        }
    }
}
