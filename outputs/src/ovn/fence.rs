//! The OVSDB lock that gives a zone one writer. Every transaction asserts it, so the server refuses
//! a writer that was replaced while it slept. A lock is one server's, so all must use the leader.

use std::time::Duration;

use anyhow::{Result, anyhow};
use evpulse_engine::Time;
use serde_json::json;

use super::json::value;
use super::rpc::{Notification, Rpc};
use evpulse_engine::output::WriterRole;

/// Two writers whose terms overlap for a moment must not trade the lock at full speed.
const STEAL_EVERY: Duration = Duration::from_millis(500);

pub const READ_ONLY: &str = "connect to a listener that is not read-only, on the active server";

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    Held,
    Stolen,
    Queued,
}

pub struct Fence {
    pub lock: String,
    state: State,
    next_steal: Time,
}

impl Fence {
    pub fn new(zone: &str) -> Self {
        // A lock's name may have only letters, digits and underscores.
        let spell = |byte: u8| match byte.is_ascii_alphanumeric() {
            true => char::from(byte).to_string(),
            false => format!("_{byte:02x}"),
        };
        Self {
            lock: format!("evpulse_{}", String::from_iter(zone.bytes().map(spell))),
            state: State::Free,
            next_steal: Time::ZERO,
        }
    }

    pub fn is_held(&self) -> bool {
        self.state == State::Held
    }

    pub fn is_queued(&self) -> bool {
        self.state == State::Queued
    }

    /// Takes note of what the server says of this lock.
    pub fn hear(&mut self, notification: &Notification) -> Result<()> {
        let is_ours = || anyhow::Ok(value(&notification.params)?[0] == self.lock);
        match notification.method.as_str() {
            "locked" if is_ours()? && self.is_queued() => self.state = State::Held,
            "stolen" if is_ours()? => self.on_stolen(),
            _ => {}
        }
        Ok(())
    }

    /// Whether another client has the lock. If none has, we have it for a moment, which holds up no
    /// writer, since those begin by stealing it.
    pub async fn is_taken(&self, rpc: &mut Rpc) -> Result<bool> {
        let answer = rpc.call("lock", json!([self.lock])).await?;
        rpc.call("unlock", json!([self.lock])).await?;
        Ok(answer["locked"] != true)
    }

    pub fn on_stolen(&mut self) {
        if self.is_held() {
            self.state = State::Stolen;
        }
    }

    /// Takes or gives up the lock, as `role` has it. Taking is stealing, since the holder may be
    /// frozen, or be our own dead connection. With no fleet to say who is right, the one that lost it waits.
    pub async fn follow(&mut self, rpc: &mut Rpc, role: WriterRole, now: Time) -> Result<()> {
        let alone = role == WriterRole::Alone;
        let request = match self.state {
            _ if role.term(now).is_none() => None,
            State::Held => return Ok(()),
            State::Queued if alone => return Ok(()),
            State::Stolen if alone => Some("lock"),
            _ if now < self.next_steal => return Ok(()),
            _ => Some("steal"),
        };
        if self.state != State::Free {
            rpc.call("unlock", json!([self.lock])).await?;
            self.state = State::Free;
        }
        if let Some(method) = request {
            self.next_steal = now + STEAL_EVERY;
            let answer = rpc.call(method, json!([self.lock])).await;
            let answer = answer.map_err(|error| match error.to_string().contains("read only") {
                true => anyhow!("{error}; {READ_ONLY}"),
                false => error,
            })?;
            self.state = match answer["locked"] == true {
                true => State::Held,
                false => State::Queued,
            };
        }
        Ok(())
    }
}
