//! What the session and its owner tell each other.

use std::sync::{Mutex, PoisonError};

use evpulse_engine::fleet::{FleetCommand, FleetUpdate};
use tokio::sync::{Notify, oneshot};

use crate::requests::{Applied, Refusal, Request};

pub type Reply = oneshot::Sender<Result<Applied, Refusal>>;

pub enum Message {
    Commands(Vec<FleetCommand>),
    Request(Request, Reply),
}

/// Updates that wait for their reader, merged into one.
#[derive(Default)]
pub struct Updates {
    waiting: Mutex<Option<FleetUpdate>>,
    posted: Notify,
}

impl Updates {
    pub fn post(&self, update: FleetUpdate) {
        let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        waiting.get_or_insert_default().merge(update);
        self.posted.notify_one();
    }

    /// It is safe to cancel.
    pub async fn next(&self) -> FleetUpdate {
        loop {
            if let Some(update) = self
                .waiting
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .take()
            {
                return update;
            }
            self.posted.notified().await;
        }
    }
}
