//! Hands libFuzzer's inputs to the target that `FUZZ_TARGET` names. One binary serves them all, so
//! that the daemon is linked once.

#![no_main]

use std::sync::LazyLock;

use evpulse_fuzz_targets::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(name, _)| *name == wanted);
    found.expect("FUZZ_TARGET names a folder of fuzz/seeds").1
});

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&TARGET), |input: &[u8]| {
    TARGET(input);
});
