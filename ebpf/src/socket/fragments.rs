//! Putting together a frame that a zero-copy driver has spread over several descriptors.
//!
//! In copy mode the kernel does this itself: it fills each chunk before it starts another, and
//! the filter redirects nothing that is longer than one.

pub struct Fragments {
    /// The start of a frame whose last descriptor has yet to be read.
    start: Vec<u8>,
    frame_len: usize,
}

impl Fragments {
    pub fn new(frame_len: usize) -> Self {
        let start = Vec::with_capacity(frame_len);
        Self { start, frame_len }
    }

    /// Takes the bytes of one descriptor, and gives `whole` the frame if they are its last.
    pub fn take(&mut self, bytes: &[u8], continues: bool, whole: impl FnOnce(&[u8])) {
        if self.start.is_empty() && !continues {
            return whole(bytes);
        }
        let room = self.frame_len - self.start.len();
        self.start.extend(bytes.iter().take(room));
        if !continues {
            whole(&self.start);
            self.start.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MAX_FRAME;

    fn frames(descriptors: &[(&[u8], bool)]) -> Vec<Vec<u8>> {
        let (mut fragments, mut frames) = (Fragments::new(MAX_FRAME), Vec::new());
        for &(bytes, continues) in descriptors {
            fragments.take(bytes, continues, |frame| frames.push(frame.to_vec()));
        }
        frames
    }

    #[test]
    fn a_frame_in_several_descriptors_comes_out_whole_even_if_the_first_is_empty() {
        let split = [
            (&b""[..], true),
            (b"ab", true),
            (b"c", false),
            (b"d", false),
        ];
        assert_eq!(frames(&split), [&b"abc"[..], b"d"]);
    }

    #[test]
    fn a_frame_is_cut_at_the_greatest_length_and_spoils_no_other() {
        let long = [(&[1; 200][..], true), (&[1; 200], false), (b"d", false)];
        assert_eq!(frames(&long), [&[1; MAX_FRAME][..], b"d"]);
    }
}
