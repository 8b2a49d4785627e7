//! One fuzz target for each parser that evpulse has of its own.
//!
//! A target hands its input to the parser, and what the parser accepts to the code behind it. It
//! panics if they do, or if they break a promise. To add one, list it in [`TARGETS`] and give it a
//! folder in `fuzz/seeds`.

mod api;
mod checksums;
mod config;
mod connections;
mod conversation;
mod discovery;
mod edit;
mod frames;
mod haproxy;
mod netlink;
mod ovsdb;
mod prober;
mod state;

/// True if the parser accepted the input.
pub type Target = fn(&[u8]) -> bool;

pub const TARGETS: &[(&str, Target)] = &[
    ("api", api::request),
    ("config", config::file),
    ("connections", connections::segments),
    ("conversation", conversation::answer),
    ("discovery", discovery::messages),
    ("frames", frames::replies),
    ("haproxy", haproxy::replies),
    ("netlink", netlink::messages),
    ("ovsdb", ovsdb::replies),
    ("state", state::file),
];

/// The first line, which says what the rest is, and the rest.
fn split(input: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = input.splitn(2, |&byte| byte == b'\n');
    let mut next = || parts.next().unwrap_or_default();
    (next(), next())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::TARGETS;

    /// A seed that a parser has come to refuse no longer leads the fuzzer anywhere.
    #[test]
    fn each_seed_is_accepted_unless_its_name_says_refused() {
        let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("../seeds");
        assert_eq!(fs::read_dir(&seeds).unwrap().count(), TARGETS.len());
        for (name, target) in TARGETS {
            for seed in fs::read_dir(seeds.join(name)).unwrap() {
                let seed = seed.unwrap();
                let good = !seed.file_name().to_string_lossy().starts_with("refused-");
                let accepted = target(&fs::read(seed.path()).unwrap());
                assert_eq!(accepted, good, "{}", seed.path().display());
            }
        }
    }
}
