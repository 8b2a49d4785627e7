//! Follows the boundaries of frames, to know how much memory h2 holds for unfinished ones.

const HEADER_BYTES: usize = 9;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const PUSH_PROMISE: u8 = 5;
const GOAWAY: u8 = 7;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;
/// One byte of a header block can name a whole field, which takes about this much once decoded.
const FIELD_BYTES: usize = 100;
/// The most that the fields of one block take, given the limit on its size.
const MAX_DECODED_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Frames {
    header: [u8; HEADER_BYTES],
    /// How much of the present frame has come, with its header.
    received: usize,
    /// The whole frames of a header block that has not ended.
    block_bytes: usize,
    has_begun: bool,
}

impl Frames {
    /// Returns false if the backend does not begin as an HTTP/2 server does.
    pub fn follow(&mut self, mut bytes: &[u8]) -> bool {
        while let Some((&byte, rest)) = bytes.split_first() {
            // No frame that is allowed has 64 KiB, so the first byte of its length is zero.
            if !self.has_begun && self.received == 0 && byte != 0 {
                return false;
            }
            if self.received < HEADER_BYTES {
                self.header[self.received] = byte;
                self.received += 1;
                bytes = rest;
                if self.received < HEADER_BYTES {
                    continue;
                }
            }
            let [high, middle, low, kind, flags, ..] = self.header;
            self.has_begun |= matches!(kind, SETTINGS | GOAWAY);
            if !self.has_begun {
                return false;
            }
            let length = HEADER_BYTES + u32::from_be_bytes([0, high, middle, low]) as usize;
            let taken = bytes.len().min(length - self.received);
            bytes = &bytes[taken..];
            self.received += taken;
            if self.received == length {
                self.received = 0;
                self.block_bytes = match (kind, flags & END_HEADERS) {
                    (HEADERS | PUSH_PROMISE | CONTINUATION, 0) => self.block_bytes + length,
                    _ => 0,
                };
            }
        }
        true
    }

    pub fn held_bytes(&self) -> usize {
        self.received + (self.block_bytes.saturating_mul(FIELD_BYTES)).min(MAX_DECODED_BYTES)
    }
}
