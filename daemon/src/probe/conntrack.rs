//! The size of this host's conntrack table. The kernel answers without taking a lock.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

const SETTINGS: &str = "/proc/sys/net";
const COUNT: &str = "/proc/sys/net/netfilter/nf_conntrack_count";
const MAX: &str = "/proc/sys/net/netfilter/nf_conntrack_max";
/// Entries come and go all the time, so a table that drops packets is seldom read at its very limit.
const FULL_PERCENT: u64 = 99;

/// The files of the count and the limit. They exist only while the module is loaded.
#[derive(Default)]
pub struct ConntrackTable {
    files: Option<[File; 2]>,
    /// As last read by [`Self::is_full`]. Zero is no limit.
    max: u64,
}

impl ConntrackTable {
    pub fn is_full(&mut self) -> bool {
        self.max = self.read(|[_, max]| max).unwrap_or(0);
        self.max > 0
            && self
                .count()
                .is_ok_and(|it| it * 100 >= self.max * FULL_PERCENT)
    }

    /// See [`evpulse_engine::prober::Wire::conntrack_entries`].
    pub fn entries(&mut self) -> Option<u64> {
        match self.count() {
            Ok(count) => (self.max == 0 || count < self.max / 2).then_some(count),
            // A sandbox may hide all of /proc/sys, which says nothing of the module.
            Err(error) => {
                (error.kind() == ErrorKind::NotFound && Path::new(SETTINGS).exists()).then_some(0)
            }
        }
    }

    fn count(&mut self) -> io::Result<u64> {
        self.read(|[count, _]| count)
    }

    fn read(&mut self, which: impl Fn(&[File; 2]) -> &File) -> io::Result<u64> {
        let files = match self.files.take() {
            Some(files) => files,
            None => [File::open(COUNT)?, File::open(MAX)?],
        };
        let mut text = [0; 24];
        let len = which(&files).read_at(&mut text, 0)?;
        self.files = Some(files);
        let text = String::from_utf8_lossy(&text[..len]);
        text.trim().parse().map_err(io::Error::other)
    }
}
