//! Phrases that the daemon and the commands share.

/// `1 pool`, `2 pools`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
