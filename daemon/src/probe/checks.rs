//! The check thread, and the probe thread's handle on it.
//!
//! It runs TCP, TLS and the protocols above them, so that a handshake never delays a SYN probe. The
//! prober bounds what waits in either channel.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use evpulse_checks::Runner;
use evpulse_engine::TlsProfile;
use evpulse_engine::stream::{Batch, StreamCommand, StreamEvents};

use super::wake;
use crate::clock;

pub type TlsProfiles = BTreeMap<String, Arc<TlsProfile>>;

enum Work {
    Commands(Batch<StreamCommand>),
    Profiles(TlsProfiles),
}

/// The thread ends when this is dropped.
pub struct CheckThread {
    work: Sender<Work>,
    events: Receiver<StreamEvents>,
}

impl CheckThread {
    /// `wakeup` is the probe thread's eventfd.
    pub fn start(wakeup: Arc<OwnedFd>) -> io::Result<Self> {
        let ((work, inbox), (outbox, events)) = (unbounded(), unbounded());
        std::thread::Builder::new()
            .name("checks".into())
            .spawn(move || run(&inbox, &outbox, &wakeup))?;
        Ok(Self { work, events })
    }

    pub fn command(&self, commands: Batch<StreamCommand>) {
        let _ = self.work.send(Work::Commands(commands));
    }

    pub fn set_profiles(&self, profiles: TlsProfiles) {
        let _ = self.work.send(Work::Profiles(profiles));
    }

    pub fn take_events(&self) -> Option<StreamEvents> {
        self.events.try_recv().ok()
    }
}

fn run(inbox: &Receiver<Work>, outbox: &Sender<StreamEvents>, wakeup: &OwnedFd) {
    let mut runner = Runner::default();
    let mut unannounced = 0;
    loop {
        let work = match runner.next_timer() {
            Some(due) => inbox.recv_timeout(due.since(clock::now())),
            None => inbox.recv().map_err(RecvTimeoutError::from),
        };
        match work {
            Ok(Work::Commands(commands)) => runner.handle(&commands, clock::now()),
            Ok(Work::Profiles(profiles)) => runner.set_profiles(profiles),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let Some(events) = runner.poll(clock::now()) else {
            continue;
        };
        unannounced += events.commands_done;
        let is_urgent = events.are_urgent() || unannounced >= StreamEvents::BACKLOG / 2;
        if outbox.send(events).is_ok() && is_urgent {
            unannounced = 0;
            wake(wakeup);
        }
    }
}
