//! HTTP/1.0 and 1.1.

mod chunked;
mod head;

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::{DataFailure, HttpCheck, Malformed, Step};

use super::answer::{Answer, Conditions};
use super::progress::Progress;
use super::{Next, Unavailable, request};
use chunked::Chunks;
use head::{Framing, HeadReader};

pub struct Script {
    request: Vec<u8>,
    /// Where in the request the backend's address goes, if the check names no host.
    address_at: Option<usize>,
    conditions: Conditions,
    is_head: bool,
    reuse: bool,
}

impl Script {
    pub fn new(check: &HttpCheck) -> Result<Self, Unavailable> {
        let is_word = |text: &str| text.bytes().all(|byte| byte > b' ');
        if !is_word(&check.method) || !is_word(&check.path) {
            return Err(Unavailable);
        }
        let mut request = format!("{} {} HTTP/1.1\r\n", check.method, check.path).into_bytes();
        let headers = request::headers(check);
        let mut address_at = None;
        if !headers.iter().any(|header| header.is("host")) {
            request.extend_from_slice(b"Host: ");
            address_at = Some(request.len());
            request.extend_from_slice(b"\r\n");
        }
        for header in headers {
            header.parse()?;
            request.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
        }
        request.extend_from_slice(b"\r\n");
        Ok(Self {
            request,
            address_at,
            conditions: Conditions::new(check)?,
            is_head: check.method == "HEAD",
            reuse: check.reuse,
        })
    }

    pub fn request_bytes(&self) -> usize {
        self.request.len()
    }
}

pub struct Client {
    script: Arc<Script>,
    backend: SocketAddr,
    reading: Reading,
    answer: Answer,
    may_keep: bool,
}

enum Reading {
    Head(HeadReader),
    /// This many bytes of the body are still to come.
    Length(u64),
    Chunks(Chunks),
    UntilClose,
    Nothing,
}

impl Client {
    pub fn new(script: Arc<Script>, backend: SocketAddr) -> Self {
        Self {
            script,
            backend,
            reading: Reading::Nothing,
            answer: Answer::default(),
            may_keep: false,
        }
    }

    pub fn ask(&mut self, output: &mut Vec<u8>) {
        self.reading = Reading::Head(HeadReader::default());
        self.answer = Answer::default();
        let request = &self.script.request;
        let (start, rest) = request.split_at(self.script.address_at.unwrap_or(0));
        output.reserve(request.len() + "255.255.255.255:65535".len());
        if self.script.address_at.is_some() {
            output.extend_from_slice(start);
            let _ = write!(output, "{}", self.backend);
        }
        output.extend_from_slice(rest);
    }

    pub fn receive(&mut self, mut bytes: &[u8], progress: &mut Progress) {
        while !bytes.is_empty() && progress.is_open() {
            progress.step = Step::RestOfAnswer;
            match self.read(&mut bytes, progress) {
                Ok(()) => {}
                Err(Malformed::HeadersTooLong) => progress.refuse(Malformed::HeadersTooLong),
                Err(malformed) => progress.fail(DataFailure::Malformed(malformed)),
            }
            let is_whole = match &self.reading {
                Reading::Length(left) => *left == 0,
                Reading::Chunks(chunks) => chunks.is_whole(),
                Reading::Head(_) | Reading::UntilClose | Reading::Nothing => false,
            };
            if is_whole && progress.is_open() {
                self.reading = Reading::Nothing;
                self.answer.end(&self.script.conditions, progress);
                progress.finish(self.may_keep);
            }
        }
    }

    pub fn end_of_input(&mut self, progress: &mut Progress) {
        // As for curl, the close stands for the empty line, as after `echo HTTP/1.1 200 OK`.
        if matches!(&self.reading, Reading::Head(head) if head.has_whole_line()) {
            self.receive(b"\n", progress);
            if matches!(self.reading, Reading::Head(_)) {
                self.receive(b"\n", progress);
            }
        }
        match &self.reading {
            Reading::UntilClose => {}
            Reading::Chunks(chunks) if chunks.is_in_trailers() => {}
            _ => return,
        }
        self.answer.end(&self.script.conditions, progress);
    }

    pub fn held_bytes(&self) -> usize {
        match &self.reading {
            Reading::Head(head) => head.held_bytes(),
            _ => self.answer.held_bytes(),
        }
    }

    /// Takes one part of the answer from the front of `bytes`.
    fn read(&mut self, bytes: &mut &[u8], progress: &mut Progress) -> Result<(), Malformed> {
        let conditions = &self.script.conditions;
        let piece = match &mut self.reading {
            Reading::Head(reader) => {
                if let Some(head) = reader.read(bytes)? {
                    self.answer.status(conditions, head.status, progress);
                    self.may_keep = self.script.reuse && head.is_persistent;
                    self.reading = match head.framing {
                        _ if self.script.is_head => Reading::Length(0),
                        Framing::Length(length) => Reading::Length(length),
                        Framing::Chunked => Reading::Chunks(Chunks::default()),
                        Framing::UntilClose => Reading::UntilClose,
                    };
                }
                return Ok(());
            }
            Reading::Length(left) => take(bytes, left),
            Reading::Chunks(chunks) => chunks.read(bytes)?,
            Reading::UntilClose => std::mem::take(bytes),
            // Nothing was asked, so the next answer could not be told from these bytes.
            Reading::Nothing => {
                progress.next = Next::Close;
                return Ok(());
            }
        };
        if !piece.is_empty() {
            self.answer.body(conditions, piece, progress);
        }
        Ok(())
    }
}

/// Takes up to `left` bytes from the front of `bytes`, and counts them off.
fn take<'a>(bytes: &mut &'a [u8], left: &mut u64) -> &'a [u8] {
    let (piece, rest) = bytes.split_at((*left).min(bytes.len() as u64) as usize);
    *left -= piece.len() as u64;
    *bytes = rest;
    piece
}
