//! The probe thread, and control's handle on it.
//!
//! ```text
//! control --- Command (bounded) + eventfd ---> probe thread <--> monitor ports, AF_XDP sockets
//!         <-- ReportBatch (bounded) + Notify ----
//! ```
//!
//! Neither side ever waits for the other: a stalled probe thread must not stop control from
//! expiring its results, and a busy control must not delay probes.

mod devices;
mod worker;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender, TrySendError, bounded};
use evpulse_ebpf::{Intake, Socket, Tap};
use evpulse_engine::Vni;
use evpulse_engine::message::{ProberCommand, ReportBatch};
use evpulse_engine::prober::Setup;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::{Notify, oneshot};

use self::worker::Worker;

/// Plans go in batches this small, so that taking one delays no probe by much.
const PLANS_PER_COMMAND: usize = 512;
const COMMANDS: usize = 64;
const REPORT_BATCHES: usize = 16;
/// How long to wait for the thread before going on without it.
const PATIENCE: Duration = Duration::from_millis(500);

pub enum Command {
    Plans(Vec<ProberCommand>),
    OpenPort(Vni, Tap),
    ClosePort(Vni),
    /// Adds a socket of a NIC, with the size of its receive ring. A NIC's first socket also sends.
    AddSocket(u32, Box<Socket>, u32),
    CloseNic(u32),
    Intake(Option<Intake>),
    /// Answered when all earlier commands have been carried out.
    Sync(oneshot::Sender<()>),
    /// Resets the probes in flight, closes everything, and answers.
    Stop(oneshot::Sender<()>),
}

pub struct Probe {
    commands: Sender<Command>,
    /// What the channel had no room for.
    backlog: VecDeque<Command>,
    doorbell: Arc<OwnedFd>,
    report_batches: Receiver<ReportBatch>,
    news: Arc<Notify>,
}

impl Probe {
    pub fn start(setup: Setup) -> anyhow::Result<Self> {
        let (commands, inbox) = bounded(COMMANDS);
        let (outbox, report_batches) = bounded(REPORT_BATCHES);
        let start = || {
            let doorbell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
            let news = Arc::new(Notify::new());
            let worker = Worker::new(setup, inbox, doorbell.clone(), outbox, news.clone())?;
            thread::Builder::new()
                .name("probe".into())
                .spawn(|| worker.run())?;
            std::io::Result::Ok((doorbell, news))
        };
        let (doorbell, news) = start().context("cannot start the probe thread")?;
        Ok(Self {
            commands,
            backlog: VecDeque::new(),
            doorbell,
            report_batches,
            news,
        })
    }

    /// Queues a command for the next [`Probe::flush`].
    pub fn send(&mut self, command: Command) {
        self.backlog.push_back(command);
    }

    pub fn command(&mut self, plan: ProberCommand) {
        // Questions are asked again anyway, and must not pile up behind a stalled thread.
        if matches!(plan, ProberCommand::Resolve(..)) && self.commands.is_full() {
            return;
        }
        match self.backlog.back_mut() {
            Some(Command::Plans(plans)) if plans.len() < PLANS_PER_COMMAND => plans.push(plan),
            _ => self.send(Command::Plans(vec![plan])),
        }
    }

    /// Passes on what fits. The thread signals [`Probe::news`] when it has made room.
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
        // It fails only when the count is at its maximum, and then the thread is woken already.
        let _ = rustix::io::write(&self.doorbell, &1_u64.to_ne_bytes());
    }

    /// Waits until there may be a report batch, or room for commands.
    pub async fn news(&self) {
        self.news.notified().await;
    }

    pub fn report_batch(&self) -> Option<ReportBatch> {
        self.report_batches.try_recv().ok()
    }

    /// Sends a [`Command::Sync`] or [`Command::Stop`], and waits a short while for the answer.
    pub async fn ask(&mut self, command: fn(oneshot::Sender<()>) -> Command) {
        let (answer, mut answered) = oneshot::channel();
        self.send(command(answer));
        let exchange = async {
            loop {
                self.flush();
                tokio::select! {
                    _ = &mut answered => break,
                    () = self.news.notified() => {}
                }
            }
        };
        if tokio::time::timeout(PATIENCE, exchange).await.is_err() {
            tracing::warn!("the probe thread does not answer");
        }
        // A signal taken above may have been for a report batch.
        self.news.notify_one();
    }
}
