//! The status line and the headers. They are collected up to the empty line, and parsed once.

use std::mem::MaybeUninit;

use evpulse_engine::{MAX_HEADER_BYTES, Malformed};
use httparse::{Header, ParserConfig, Response, Status};

const PREFIX: &[u8] = b"HTTP/";
/// A head with no more lines than this is parsed with no allocation.
const USUAL_LINES: usize = 48;

pub struct Head {
    pub status: u16,
    pub framing: Framing,
    /// The server lets the connection be used again.
    pub is_persistent: bool,
}

pub enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

#[derive(Default)]
pub struct HeadReader {
    /// Empty unless the head has come in pieces.
    collected: Vec<u8>,
    /// The first byte of the line that has not ended yet.
    line_starts_with: Option<u8>,
    lines: usize,
    /// With those of interim answers.
    total_bytes: usize,
}

impl HeadReader {
    /// Takes bytes up to the end of one head, and returns it unless it is an interim answer.
    pub fn read(&mut self, bytes: &mut &[u8]) -> Result<Option<Head>, Malformed> {
        let start = self.collected.iter().chain(*bytes).zip(PREFIX);
        if !start.into_iter().all(|(a, b)| a.eq_ignore_ascii_case(b)) {
            return Err(Malformed::NotHttp);
        }
        let end = self.find_end(bytes);
        let (piece, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
        *bytes = rest;
        self.total_bytes += piece.len();
        if self.total_bytes > MAX_HEADER_BYTES {
            return Err(Malformed::HeadersTooLong);
        }
        if end.is_none() || !self.collected.is_empty() {
            self.collected.extend_from_slice(piece);
        }
        if end.is_none() {
            return Ok(None);
        }
        let collected = std::mem::take(&mut self.collected);
        let text = if collected.is_empty() {
            piece
        } else {
            &collected
        };
        let lines = std::mem::take(&mut self.lines);
        let head = parse(text, lines).or_else(|_| parse(&normalize(text)?, lines))?;
        Ok(Some(head).filter(|head| head.status >= 200 || head.status == 101))
    }

    pub fn has_whole_line(&self) -> bool {
        self.lines > 0
    }

    pub fn held_bytes(&self) -> usize {
        self.collected.capacity()
    }

    fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while let Some(&byte) = bytes.get(at) {
            let first = *self.line_starts_with.get_or_insert(byte);
            at += memchr::memchr(b'\n', &bytes[at..])? + 1;
            self.line_starts_with = None;
            self.lines += 1;
            if matches!(first, b'\r' | b'\n') {
                return Some(at);
            }
        }
        None
    }
}

fn parse(text: &[u8], lines: usize) -> Result<Head, Malformed> {
    let mut usual = [const { MaybeUninit::uninit() }; USUAL_LINES];
    let mut many;
    let headers = if lines <= USUAL_LINES {
        &mut usual[..]
    } else {
        many = vec![MaybeUninit::uninit(); lines];
        &mut many[..]
    };
    let mut response = Response::new(&mut []);
    let parsed = ParserConfig::default()
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .parse_response_with_uninit_headers(&mut response, text, headers);
    match (parsed, response.code) {
        (Ok(Status::Complete(_)), Some(status @ 100..)) => {
            interpret(status, response.version == Some(1), response.headers)
        }
        (_, Some(100..)) => Err(Malformed::HttpHeaders),
        _ => Err(Malformed::NotHttp),
    }
}

/// Rewrites what curl accepts and httparse does not: other spellings of the status line, and
/// control characters.
fn normalize(text: &[u8]) -> Result<Vec<u8>, Malformed> {
    let mut lines = text.split(|&byte| byte == b'\n');
    let mut words = (lines.next().unwrap_or_default())
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty());
    let version = match words.next().and_then(|word| word.get(PREFIX.len()..)) {
        Some(b"1.1") => b"HTTP/1.1 ",
        Some([b'1'..=b'3', ..]) => b"HTTP/1.0 ",
        _ => return Err(Malformed::NotHttp),
    };
    let status = (words.next().and_then(|word| word.get(..3))).ok_or(Malformed::NotHttp)?;
    let mut normal = [version, status, b"\n"].concat();
    for line in lines.take_while(|line| !matches!(line, [] | [b'\r', ..])) {
        let printable = |&byte: &u8| if byte.is_ascii_control() { b' ' } else { byte };
        normal.extend(line.iter().map(printable));
        normal.push(b'\n');
    }
    normal.push(b'\n');
    Ok(normal)
}

/// RFC 9112, sections 6.3 and 9.3.
fn interpret(status: u16, is_http_1_1: bool, headers: &[Header]) -> Result<Head, Malformed> {
    let (mut length, mut is_chunked) = (None, false);
    let (mut says_close, mut says_keep_alive) = (false, false);
    for header in headers {
        let is = |name: &str| header.name.eq_ignore_ascii_case(name);
        let lists = |word: &[u8]| {
            (header.value.split(|&byte| matches!(byte, b',' | b';')))
                .any(|item| item.trim_ascii().eq_ignore_ascii_case(word))
        };
        if is("content-length") {
            length = Some(header.value);
        } else if is("transfer-encoding") {
            is_chunked |= lists(b"chunked");
        } else if is("connection") {
            says_close |= lists(b"close");
            says_keep_alive |= lists(b"keep-alive");
        }
    }
    let framing = match length {
        _ if matches!(status, ..200 | 204 | 304) => Framing::Length(0),
        _ if is_chunked => Framing::Chunked,
        Some(length) => parse_length(length)?,
        None => Framing::UntilClose,
    };
    Ok(Head {
        status,
        framing,
        is_persistent: (is_http_1_1 || says_keep_alive) && !says_close && status != 101,
    })
}

/// As in curl, what follows the digits is ignored, and so is a length too great to hold.
fn parse_length(value: &[u8]) -> Result<Framing, Malformed> {
    let value = value.strip_prefix(b"+").unwrap_or(value);
    if !value.first().is_some_and(u8::is_ascii_digit) {
        return Err(Malformed::HttpHeaders);
    }
    let length = (value.iter().take_while(|byte| byte.is_ascii_digit()))
        .try_fold(0, |sum: i64, digit| {
            sum.checked_mul(10)?.checked_add((digit - b'0').into())
        });
    Ok(length.map_or(Framing::UntilClose, |length| Framing::Length(length as u64)))
}
