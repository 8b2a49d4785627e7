//! The probe thread, and control's handle on it.
//!
//! ```text
//! control --- Command (bounded) + eventfd ---> probe thread <--> monitor ports, AF_XDP sockets
//!         <-- ReportBatch (bounded) + Notify ----  |  ^
//!                                   StreamCommand  v  |  StreamEvent + eventfd
//!                                              check thread
//! ```
//!
//! Neither side ever waits for the other: a stalled probe thread must not stop control from
//! expiring its results, and a busy control must not delay probes.

mod checks;
mod command;
mod conntrack;
mod devices;
mod ports;
mod thread;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender, TrySendError, bounded};
use evpulse_engine::message::{ProberCommand, ReportBatch};
use evpulse_engine::prober::Setup;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::{Notify, oneshot};

pub use self::checks::TlsProfiles;
pub use self::command::Command;
use self::thread::ProbeLoop;

/// The prober's commands go in batches this small, so that taking one delays no probe by much.
const BATCH_SIZE: usize = 512;
const COMMANDS: usize = 64;
const REPORT_BATCHES: usize = 16;
/// How long to wait for the thread before going on without it.
pub const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

fn wake(eventfd: &OwnedFd) {
    // It fails only when the count is at its maximum, and then the thread is woken already.
    let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
}

pub struct Probe {
    commands: Sender<Command>,
    /// What the channel had no room for.
    backlog: VecDeque<Command>,
    wakeup: Arc<OwnedFd>,
    report_batches: Receiver<ReportBatch>,
    ready: Arc<Notify>,
}

impl Probe {
    /// Call it within a runtime, whose blocking threads will close the descriptors.
    pub fn start(setup: Setup) -> anyhow::Result<Self> {
        let (commands, inbox) = bounded(COMMANDS);
        let (outbox, report_batches) = bounded(REPORT_BATCHES);
        let start = || {
            let wakeup = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
            let ready = Arc::new(Notify::new());
            let probe_loop = ProbeLoop::new(setup, inbox, wakeup.clone(), outbox, ready.clone())?;
            std::thread::Builder::new()
                .name("probe".into())
                .spawn(|| probe_loop.run())?;
            std::io::Result::Ok((wakeup, ready))
        };
        let (wakeup, ready) = start().context("cannot start the probe thread")?;
        Ok(Self {
            commands,
            backlog: VecDeque::new(),
            wakeup,
            report_batches,
            ready,
        })
    }

    /// Queues a command for the next [`Probe::flush`].
    pub fn send(&mut self, command: Command) {
        self.backlog.push_back(command);
    }

    pub fn command(&mut self, command: ProberCommand) {
        // Addresses are asked for again anyway, and must not pile up behind a stalled thread.
        if matches!(command, ProberCommand::Resolve(..)) && self.commands.is_full() {
            return;
        }
        match self.backlog.back_mut() {
            Some(Command::Prober(batch)) if batch.len() < BATCH_SIZE => batch.push(command),
            _ => self.send(Command::Prober(vec![command])),
        }
    }

    /// Passes on what fits. The thread signals [`Probe::ready`] when it has made room.
    pub fn flush(&mut self) {
        if self.backlog.is_empty() {
            return;
        }
        while let Some(command) = self.backlog.pop_front() {
            if let Err(TrySendError::Full(command)) = self.commands.try_send(command) {
                self.backlog.push_front(command);
                break;
            }
        }
        wake(&self.wakeup);
    }

    /// Waits until there may be a report batch, or room for commands.
    pub async fn ready(&self) {
        self.ready.notified().await;
    }

    /// Those that are waiting. It ends however fast more come, and those wake [`Self::ready`].
    pub fn report_batches(&self) -> Vec<ReportBatch> {
        self.report_batches
            .try_iter()
            .take(REPORT_BATCHES)
            .collect()
    }

    /// Sends a [`Command::Stop`], and waits a short while for the answer.
    pub async fn stop(&mut self) {
        let (answer, mut answered) = oneshot::channel();
        self.send(Command::Stop(answer));
        let exchange = async {
            loop {
                self.flush();
                tokio::select! {
                    _ = &mut answered => break,
                    () = self.ready.notified() => {}
                }
            }
        };
        if tokio::time::timeout(ANSWER_TIMEOUT, exchange)
            .await
            .is_err()
        {
            tracing::warn!("the probe thread does not answer");
        }
    }
}
