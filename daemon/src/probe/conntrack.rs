//! Whether this host's conntrack table is full. The kernel answers without taking a lock.

use std::fs::File;
use std::os::unix::fs::FileExt;

const COUNT: &str = "/proc/sys/net/netfilter/nf_conntrack_count";
const MAX: &str = "/proc/sys/net/netfilter/nf_conntrack_max";
/// Entries come and go all the time, so a table that drops packets is seldom read at its very limit.
const FULL_PERCENT: u64 = 99;

/// The count and the limit. They exist only while the module is loaded.
#[derive(Default)]
pub struct ConntrackTable(Option<[File; 2]>);

impl ConntrackTable {
    pub fn is_full(&mut self) -> bool {
        let open = || Some([File::open(COUNT).ok()?, File::open(MAX).ok()?]);
        let Some(files) = self.0.take().or_else(open) else {
            return false;
        };
        let [Some(count), Some(max)] = files.each_ref().map(read_number) else {
            return false;
        };
        self.0 = Some(files);
        // A limit of zero is none.
        max > 0 && count * 100 >= max * FULL_PERCENT
    }
}

fn read_number(file: &File) -> Option<u64> {
    let mut text = [0; 24];
    let len = file.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..len]).ok()?.trim().parse().ok()
}
