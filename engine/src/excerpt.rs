//! Quoting what a peer has said, in a message of our own.

const SHOWN_CHARS: usize = 300;

/// The start of the first line of `text`, with nothing that a terminal would obey.
pub fn excerpt(text: &str) -> String {
    let line = text.trim_start().chars().take_while(|c| !c.is_control());
    line.take(SHOWN_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_one_short_and_harmless_line() {
        assert_eq!(excerpt("\n no\nmore"), "no");
        assert_eq!(excerpt("red\x1b[31m"), "red");
        assert_eq!(excerpt(&"é".repeat(1000)), "é".repeat(SHOWN_CHARS));
    }
}
