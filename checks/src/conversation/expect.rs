//! Sends fixed bytes, and looks for a pattern in what comes back.

use std::sync::Arc;

use evpulse_engine::{DataFailure, ExpectCheck, Expected, MAX_BODY_BYTES, Protocol, Secret, Step};

use super::progress::Progress;
use super::search::{Pattern, Rest, Search};
use super::{Next, Unavailable};

pub struct Script {
    send: Secret,
    pattern: Pattern,
    transport: Protocol,
}

impl Script {
    pub fn new(check: &ExpectCheck, transport: Protocol) -> Result<Self, Unavailable> {
        let pattern = match &check.expect {
            Some(Expected::Regex(source)) => Pattern::regex(source)?,
            Some(Expected::Bytes(bytes)) => Pattern::text(bytes),
            None => Pattern::text(&[]),
        };
        Ok(Self {
            send: check.send.clone(),
            pattern,
            transport,
        })
    }

    pub fn request_bytes(&self) -> usize {
        self.send.expose().len()
    }
}

pub struct Client {
    script: Arc<Script>,
    search: Search,
    answer_bytes: usize,
}

impl Client {
    pub fn new(script: Arc<Script>) -> Self {
        Self {
            script,
            search: Search::default(),
            answer_bytes: 0,
        }
    }

    pub fn ask(&self, output: &mut Vec<u8>) {
        output.extend_from_slice(self.script.send.expose());
    }

    pub fn receive(&mut self, bytes: &[u8], progress: &mut Progress) {
        let room = MAX_BODY_BYTES.saturating_sub(self.answer_bytes);
        let rest = match self.script.transport {
            Protocol::Udp => Rest::Nothing,
            _ if bytes.is_empty() => return,
            _ if bytes.len() > room => Rest::Unread,
            _ => Rest::Unknown,
        };
        progress.step = Step::RestOfAnswer;
        self.answer_bytes += bytes.len();
        self.search(&bytes[..room.min(bytes.len())], rest, progress);
        if rest == Rest::Unread {
            progress.next = Next::Reset;
        }
    }

    pub fn end_of_input(&mut self, progress: &mut Progress) {
        if self.answer_bytes > 0 {
            self.search(&[], Rest::Nothing, progress);
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.search.held_bytes()
    }

    fn search(&mut self, piece: &[u8], rest: Rest, progress: &mut Progress) {
        if self.search.feed(&self.script.pattern, piece, rest) {
            progress.conclude(Ok(()));
        } else if rest != Rest::Unknown {
            progress.fail(DataFailure::Unexpected);
        }
    }
}
