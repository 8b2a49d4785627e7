//! A file that starts with a snapshot in JSON, and goes on with one line of JSON for each change.
//!
//! So a change costs its own size. A new snapshot replaces the file when the changes have outgrown
//! the old one. A crash leaves the old file or the new, at worst with half a line at its end.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// However small the snapshot, this many bytes of changes may follow it.
const MIN_CHANGE_BYTES: u64 = 1 << 20;

pub struct Decoded<'a> {
    pub snapshot: &'a str,
    pub changes: Vec<&'a str>,
    /// The length of the text, without a last line that was cut short.
    pub len: usize,
}

pub fn decode(text: &[u8]) -> serde_json::Result<Decoded<'_>> {
    let mut reader = serde_json::Deserializer::from_slice(text);
    let snapshot = <&RawValue>::deserialize(&mut reader)?.get();
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<&RawValue>();
    values.next();
    let (mut changes, mut len) = (Vec::new(), values.byte_offset());
    while let Some(change) = values.next() {
        match change {
            Ok(change) => changes.push(change.get()),
            Err(_) if !text[len..].trim_ascii_start().contains(&b'\n') => break,
            Err(error) => return Err(error),
        }
        len = values.byte_offset();
    }
    Ok(Decoded {
        snapshot,
        changes,
        len,
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// A write returns when it would survive a power cut.
    Synced,
    /// It needs to survive only the daemon.
    Cached,
}

pub struct Journal {
    path: PathBuf,
    durability: Durability,
    /// `None` while the next write must be a snapshot.
    lengths: Option<Lengths>,
}

/// Where the snapshot ends, and where the last change does, each without its newline.
#[derive(Clone, Copy)]
struct Lengths {
    snapshot: u64,
    whole: u64,
}

impl Journal {
    pub fn new(path: PathBuf, durability: Durability) -> Self {
        Self {
            path,
            durability,
            lengths: None,
        }
    }

    /// Goes on from the end of the file that was `decoded`.
    pub fn resume(&mut self, decoded: &Decoded<'_>) {
        let whole = decoded.len as u64;
        let snapshot = match decoded.changes.is_empty() {
            true => whole,
            false => decoded.snapshot.len() as u64,
        };
        self.lengths = Some(Lengths { snapshot, whole });
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The bytes in the file, unless the next write must be a snapshot.
    pub fn len(&self) -> Option<u64> {
        self.lengths
            .filter(|_| self.path.exists())
            .map(|it| it.whole + 1)
    }

    pub fn has_changes(&self) -> bool {
        self.lengths.is_some_and(|it| it.whole > it.snapshot)
    }

    /// Whether a new snapshot would cost less than the changes since the last one have.
    pub fn is_overgrown(&self) -> bool {
        (self.lengths).is_some_and(|it| it.whole - it.snapshot > it.snapshot.max(MIN_CHANGE_BYTES))
    }

    /// Adds a change, which is one line of JSON. A failure leaves the file as it was.
    pub fn append(&mut self, change: &[u8]) -> io::Result<()> {
        let lengths = self.lengths.as_mut().ok_or(io::ErrorKind::NotFound)?;
        let file = File::options().write(true).open(&self.path)?;
        let (start, line) = (lengths.whole, [b"\n", change, b"\n"].concat());
        let old_len = file.metadata()?.len().min(start + 1);
        // What a crash has left of a line may be longer than this one.
        let written = (file.set_len(old_len))
            .and_then(|()| file.write_all_at(&line, start))
            .and_then(|()| sync(&file, self.durability));
        match written {
            Ok(()) => lengths.whole += line.len() as u64 - 1,
            Err(_) => file.set_len(old_len)?,
        }
        written
    }

    /// Replaces the file with a snapshot, which is one line of JSON.
    pub fn replace(&mut self, snapshot: &[u8]) -> io::Result<()> {
        let draft = self.path.with_extension("new");
        let write = || {
            let mut options = File::options();
            options.write(true).create(true).truncate(true).mode(0o640);
            let mut file = options.open(&draft)?;
            file.write_all(snapshot)?;
            file.write_all(b"\n")?;
            sync(&file, self.durability)?;
            fs::rename(&draft, &self.path)
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft)))?;
        self.lengths = None;
        if let Some(dir) = self
            .path
            .parent()
            .filter(|_| self.durability == Durability::Synced)
        {
            File::open(dir)?.sync_all()?;
        }
        let len = snapshot.len() as u64;
        self.lengths = Some(Lengths {
            snapshot: len,
            whole: len,
        });
        Ok(())
    }

    /// For a file of the run directory: adds `change`, or writes the `snapshot` that includes it.
    /// A failure removes the file, since an old one could bring back a backend that has failed.
    pub fn update<S: Serialize>(
        &mut self,
        change: Option<&impl Serialize>,
        snapshot: impl FnOnce() -> S,
    ) -> io::Result<()> {
        let written = match change.filter(|_| self.len().is_some() && !self.is_overgrown()) {
            Some(change) => self.append(&serde_json::to_vec(change)?),
            None => self.replace(&serde_json::to_vec(&snapshot())?),
        };
        written.inspect_err(|_| drop(fs::remove_file(&self.path)))
    }
}

fn sync(file: &File, durability: Durability) -> io::Result<()> {
    match durability {
        Durability::Synced => file.sync_data(),
        Durability::Cached => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(text: &[u8]) -> Vec<String> {
        let decoded = decode(text).unwrap();
        let values = [decoded.snapshot].into_iter().chain(decoded.changes);
        values.map(str::to_owned).collect()
    }

    #[test]
    fn a_crash_at_any_byte_loses_only_the_change_that_was_being_written() -> io::Result<()> {
        let dir = tempfile::tempdir()?;
        let path = dir.path().join("file.json");
        let (before, torn) = ("{\"a\":1}\n{\"b\":2}\n", "{\"c\":\"a long value\"}");
        for cut in 0..torn.len() {
            let text = [before, &torn[..cut]].concat();
            fs::write(&path, &text)?;
            let mut journal = Journal::new(path.clone(), Durability::Synced);
            journal.resume(&decode(text.as_bytes())?);
            journal.append(b"[4]")?;
            assert_eq!(fs::read_to_string(&path)?, [before, "[4]\n"].concat());
        }
        Ok(())
    }

    #[test]
    fn a_snapshot_with_no_newline_or_with_many_takes_changes() -> io::Result<()> {
        let dir = tempfile::tempdir()?;
        let path = dir.path().join("file.json");
        for text in ["{}", "{}\r\n\r\n", "\n{\n}\n"] {
            fs::write(&path, text)?;
            let mut journal = Journal::new(path.clone(), Durability::Cached);
            journal.resume(&decode(text.as_bytes())?);
            assert!(!journal.has_changes());
            journal.append(b"[1]")?;
            journal.append(b"[2]")?;
            assert_eq!(values(&fs::read(&path)?), [text.trim(), "[1]", "[2]"]);
        }
        Ok(())
    }

    #[test]
    fn a_damaged_line_that_was_written_whole_is_an_error() {
        assert!(decode(b"{}\n{\"a\"\n{}\n").is_err());
        assert!(decode(b"{}\n{\"a\":!}\n").is_err());
        assert_eq!(values(b"{}\n[1]\n\0\0\0"), ["{}", "[1]"]);
    }

    #[test]
    fn changes_give_way_to_a_snapshot_when_they_outgrow_it() -> io::Result<()> {
        let dir = tempfile::tempdir()?;
        let mut journal = Journal::new(dir.path().join("file.json"), Durability::Cached);
        let (change, mut snapshots) = ("x".repeat(1 << 16), 0);
        for _ in 0..100 {
            journal.update(Some(&change), || snapshots += 1)?;
            assert!(journal.path().metadata()?.len() < MIN_CHANGE_BYTES + (1 << 17));
        }
        assert_eq!(snapshots, 6);
        Ok(())
    }
}
