//! The chunked transfer coding (RFC 9112, section 7.1), read with no buffer.
//!
//! As in curl, whatever stands between a size or a chunk and the end of its line is skipped.

use evpulse_engine::Malformed;

#[derive(Clone, Copy, Default)]
pub enum Chunks {
    #[default]
    BeforeSize,
    Size(u64),
    Extensions(u64),
    /// This many bytes of the chunk are still to come.
    Data(u64),
    AfterData,
    BeforeTrailer,
    Trailer,
    Whole,
}

impl Chunks {
    /// Takes bytes up to the end of the next piece of the body, and returns that piece.
    pub fn read<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
        while let Some((&byte, rest)) = bytes.split_first() {
            let digit = char::from(byte).to_digit(16).map(u64::from);
            *self = match (*self, byte, digit) {
                (Self::Whole, ..) => break,
                (Self::Data(mut left), ..) => {
                    let piece = super::take(bytes, &mut left);
                    *self = match left {
                        0 => Self::AfterData,
                        _ => Self::Data(left),
                    };
                    return Ok(piece);
                }
                (Self::BeforeSize, _, digit) => Self::Size(digit.ok_or(Malformed::HttpBody)?),
                (Self::Size(size), _, Some(digit)) => {
                    Self::Size(size.checked_mul(16).ok_or(Malformed::HttpBody)? + digit)
                }
                (Self::Size(0) | Self::Extensions(0), b'\n', _) => Self::BeforeTrailer,
                (Self::Size(size) | Self::Extensions(size), b'\n', _) => Self::Data(size),
                (Self::Size(size) | Self::Extensions(size), ..) => Self::Extensions(size),
                (Self::AfterData, b'\n', _) => Self::BeforeSize,
                (Self::AfterData, ..) => Self::AfterData,
                (Self::BeforeTrailer, b'\n', _) => Self::Whole,
                (Self::BeforeTrailer, b'\r', _) | (Self::Trailer, b'\n', _) => Self::BeforeTrailer,
                (Self::BeforeTrailer | Self::Trailer, ..) => Self::Trailer,
            };
            *bytes = rest;
        }
        Ok(&[])
    }

    pub fn is_whole(&self) -> bool {
        matches!(self, Self::Whole)
    }

    /// The last chunk has come.
    pub fn is_in_trailers(&self) -> bool {
        matches!(self, Self::BeforeTrailer | Self::Trailer)
    }
}
