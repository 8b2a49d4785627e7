//! The daemon's end of the session.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use evpulse_config::Fleet;
use evpulse_engine::Time;
use evpulse_engine::fleet::{FleetCommand, FleetUpdate};
use tokio::runtime::Builder;
use tokio::sync::{mpsc, oneshot};

use crate::message::{Message, Updates};
use crate::requests::{Applied, Refusal, Request};
use crate::session::Session;

/// How long a stopping daemon waits for etcd to hear of it. After that, its lease runs out.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);

/// Dropping it leaves the fleet.
pub struct FleetLink {
    messages: mpsc::UnboundedSender<Message>,
    updates: Arc<Updates>,
    ended: oneshot::Receiver<()>,
}

impl FleetLink {
    /// The session begins with the first [`Self::send`]. See [`evpulse_engine::fleet::HostRecord`]
    /// for `installation`.
    pub fn start(
        settings: &Fleet,
        host: &str,
        installation: String,
        clock: fn() -> Time,
    ) -> anyhow::Result<Self> {
        let ((messages, inbox), (end, ended)) = (mpsc::unbounded_channel(), oneshot::channel());
        let updates = Arc::new(Updates::default());
        let session = Session::new(
            settings,
            (host, installation),
            (inbox, updates.clone()),
            clock,
        );
        let start = || {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            // It outlives this end for as long as it takes to give up the lease.
            thread::Builder::new().name("fleet".into()).spawn(move || {
                runtime.block_on(session.run());
                drop(end);
                // The lookup of a name may be hanging.
                runtime.shutdown_background();
            })
        };
        start().context("cannot start the fleet's thread")?;
        Ok(Self {
            messages,
            updates,
            ended,
        })
    }

    pub fn send(&self, commands: Vec<FleetCommand>) {
        // The session reads for as long as this end exists.
        let _ = self.messages.send(Message::Commands(commands));
    }

    /// The answer comes when etcd has given its own. A request whose answer is dropped is skipped.
    pub fn request(&self, request: Request) -> oneshot::Receiver<Result<Applied, Refusal>> {
        let (reply, answer) = oneshot::channel();
        let _ = self.messages.send(Message::Request(request, reply));
        answer
    }

    /// What has changed since the last call. It is safe to cancel.
    pub async fn update(&self) -> FleetUpdate {
        self.updates.next().await
    }

    /// Gives up the lease, so that other hosts take over at once.
    pub async fn leave(self) {
        drop(self.messages);
        let _ = tokio::time::timeout(LEAVE_TIMEOUT, self.ended).await;
    }
}
