//! Other people's text, made safe to show.

use std::borrow::Cow;

/// Escapes whatever would move the cursor, reorder the line or hide in it, so that a cgroup's
/// name cannot forge output in a terminal or a log.
pub fn plain(text: &str) -> Cow<'_, str> {
    if !text.contains(is_invisible) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_invisible(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

/// Controls, spaces other than the plain one, and Unicode's default-ignorable code points, which
/// include the bidirectional marks.
pub fn is_invisible(c: char) -> bool {
    c.is_control()
        || (c.is_whitespace() && c != ' ')
        || matches!(u32::from(c),
            0xad | 0x34f | 0x61c | 0x115f..=0x1160 | 0x17b4..=0x17b5 | 0x180b..=0x180f
            | 0x200b..=0x200f | 0x202a..=0x202e | 0x2060..=0x206f | 0x3164 | 0xfe00..=0xfe0f
            | 0xfeff | 0xffa0 | 0xfff0..=0xfffb | 0x1bca0..=0x1bca3 | 0x1d173..=0x1d17a
            | 0xe0000..=0xe0fff)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_names_are_untouched() {
        let name = r"system.slice/caf\x2dé 批处理.service";
        assert!(matches!(plain(name), Cow::Borrowed(same) if same == name));
    }

    #[test]
    fn what_a_terminal_would_obey_is_escaped() {
        assert_eq!(
            plain("a\n\x1b[2J\u{9b}\u{202e}\u{200b}"),
            r"a\n\u{1b}[2J\u{9b}\u{202e}\u{200b}"
        );
    }
}
