//! Text that a peer has chosen, made safe to show.

use std::fmt::{self, Display, Write};

/// Displays its contents on one line, with no character that a terminal would act on or that would
/// reorder or hide text. Each such character becomes its JSON escape, so JSON keeps its meaning.
pub struct Escaped<T>(pub T);

fn needs_escape(it: char) -> bool {
    let is_bidi = matches!(it, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}');
    // The two joiners are left alone, since several scripts and emoji need them.
    let is_invisible =
        matches!(it, '\u{200b}' | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{fff9}'..='\u{fffb}');
    // The soft hyphen, blank fillers and tags, which can spell out a whole text unseen.
    let is_blank = matches!(it, '\u{ad}' | '\u{34f}' | '\u{180e}' | '\u{e0000}'..='\u{e007f}')
        || matches!(it, '\u{115f}' | '\u{1160}' | '\u{3164}' | '\u{ffa0}');
    it.is_control() || matches!(it, '\u{2028}' | '\u{2029}') || is_bidi || is_invisible || is_blank
}

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|it| match it {
            '\n' => f.write_str("\\n"),
            '\r' => f.write_str("\\r"),
            '\t' => f.write_str("\\t"),
            _ if needs_escape(it) => {
                it.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(f, "\\u{unit:04x}"))
            }
            _ => f.write_char(it),
        })
    }
}

/// `text`, or as much of it as fits `limit` bytes and then an ellipsis.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    let end = (0..=limit).rev().find(|&end| text.is_char_boundary(end));
    format!("{}...", &text[..end.unwrap_or(0)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_terminal_acts_on_is_escaped_and_ordinary_unicode_is_not() {
        let shown = Escaped("\x1b]0;x\x07\n\r\x7f\u{9b}\u{202e}\u{2066}\u{2028}").to_string();
        assert_eq!(shown, r"\u001b]0;x\u0007\n\r\u007f\u009b\u202e\u2066\u2028");
        let ordinary = "é e\u{301} 层 שלום 👩\u{200d}🔬 \"a\\b\"";
        assert_eq!(Escaped(ordinary).to_string(), ordinary);
    }

    #[test]
    fn text_is_clipped_between_characters() {
        assert_eq!([clip("aéb", 2), clip("aéb", 3), clip("aéb", 4)], ["a...", "aé...", "aéb"]);
    }
}
