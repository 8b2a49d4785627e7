//! Inputs for the targets that take frames. The fuzzer could not guess a probe's token, so an input
//! is a list of edits, each to a frame that is genuine.

use crate::checksums::mend;

/// Four bytes for the first three fields and the length of the last, and then that.
pub struct Edit<'a> {
    /// Which genuine frame.
    pub choice: u8,
    flags: u8,
    /// How long to wait afterwards, in the target's unit.
    pub pause: u8,
    /// Each is a place, counted from the frame's end, what to do there, and a byte.
    changes: &'a [u8],
}

impl<'a> Edit<'a> {
    pub const BY_PORT: u8 = 1;
    pub const TAGGED: u8 = 2;
    pub const OVER_IPV6: u8 = 4;
    const UNMENDED: u8 = 8;
    /// The changes are the whole frame.
    const LITERAL: u8 = 128;

    pub fn list(mut input: &'a [u8]) -> impl Iterator<Item = Self> {
        let edits = std::iter::from_fn(move || {
            let (&[choice, flags, pause, length], rest) = input.split_first_chunk()?;
            let changes;
            (changes, input) = rest.split_at(rest.len().min(length.into()));
            Some(Self {
                choice,
                flags,
                pause,
                changes,
            })
        });
        edits.take(64)
    }

    pub fn is(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// `inner` is where the frame starts whose checksums are mended.
    pub fn apply(&self, frame: &[u8], inner: usize) -> Vec<u8> {
        let (mut frame, changes) = match self.is(Self::LITERAL) {
            true => (self.changes.to_vec(), &[][..]),
            false => (frame.to_vec(), self.changes.as_chunks().0),
        };
        for &[place, action, byte] in changes {
            let at = frame.len() - usize::from(place) % (frame.len() + 1);
            match action % 8 {
                0 => frame.truncate(at),
                1 => frame.insert(at, byte),
                2 => drop(frame.splice(at..at, [byte, 0, 0, 0, 0, 0, 0, 0])),
                _ => frame.iter_mut().skip(at).take(1).for_each(|it| *it = byte),
            }
        }
        if !self.is(Self::UNMENDED) {
            frame.get_mut(inner..).and_then(mend);
        }
        frame
    }
}
