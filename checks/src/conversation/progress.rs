//! How far one request has got: its verdict, and what is to become of the connection.

use evpulse_engine::{DataFailure, Malformed, Step};

use super::{Next, Verdict};

pub struct Progress {
    verdict: Option<Verdict>,
    is_taken: bool,
    pub next: Next,
    /// What is awaited once any TLS handshake is over.
    pub step: Step,
}

impl Progress {
    pub fn new() -> Self {
        Self {
            verdict: None,
            is_taken: false,
            next: Next::Wait,
            step: Step::Answer,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.next, Next::Wait | Next::Keep)
    }

    pub fn has_verdict(&self) -> bool {
        self.verdict.is_some()
    }

    pub fn take_verdict(&mut self) -> Option<Verdict> {
        let verdict = self.verdict.filter(|_| !self.is_taken);
        self.is_taken |= verdict.is_some();
        verdict
    }

    /// The first verdict stands.
    pub fn judge(&mut self, verdict: Verdict) {
        self.verdict.get_or_insert(verdict);
    }

    /// Judges, and closes the connection.
    pub fn conclude(&mut self, verdict: Verdict) {
        self.judge(verdict);
        if self.is_open() {
            self.next = Next::Close;
        }
    }

    pub fn fail(&mut self, failure: DataFailure) {
        self.conclude(Err(failure));
    }

    /// The backend has gone beyond a limit, so nothing more of it is read.
    pub fn refuse(&mut self, limit: Malformed) {
        self.judge(Err(DataFailure::Malformed(limit)));
        self.next = Next::Reset;
    }

    /// The answer is whole. The connection is kept only if it has passed.
    pub fn finish(&mut self, may_keep: bool) {
        self.next = match may_keep && self.verdict == Some(Ok(())) {
            true => Next::Keep,
            false => Next::Close,
        };
    }
}
