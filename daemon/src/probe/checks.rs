//! The check thread, and the probe thread's handle on it.
//!
//! It runs TCP, TLS and the protocols above them, so that a handshake never delays a SYN probe. The
//! prober bounds what waits in either channel.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{self, Thread};

use crossbeam_channel::{Receiver, Sender, TryRecvError, unbounded};
use evpulse_checks::Runner;
use evpulse_engine::TlsProfile;
use evpulse_engine::stream::{Batch, StreamCommand, StreamEvents};

use super::wake;
use crate::clock;

pub type TlsProfiles = BTreeMap<String, Arc<TlsProfile>>;

enum Work {
    Commands(Batch<StreamCommand>),
    Profiles(TlsProfiles),
    Stop,
}

pub struct CheckThread {
    thread: Thread,
    work: Sender<Work>,
    events: Receiver<StreamEvents>,
}

impl CheckThread {
    /// `wakeup` is the probe thread's eventfd.
    pub fn start(wakeup: Arc<OwnedFd>) -> io::Result<Self> {
        let ((work, inbox), (outbox, events)) = (unbounded(), unbounded());
        let started = thread::Builder::new()
            .name("checks".into())
            .spawn(move || run(&inbox, &outbox, &wakeup))?;
        let thread = started.thread().clone();
        Ok(Self {
            thread,
            work,
            events,
        })
    }

    pub fn command(&self, commands: Batch<StreamCommand>) {
        self.send(Work::Commands(commands));
    }

    pub fn set_profiles(&self, profiles: TlsProfiles) {
        self.send(Work::Profiles(profiles));
    }

    fn send(&self, work: Work) {
        let _ = self.work.send(work);
        self.thread.unpark();
    }

    pub fn take_events(&self) -> Option<StreamEvents> {
        self.events.try_recv().ok()
    }
}

impl Drop for CheckThread {
    fn drop(&mut self) {
        self.send(Work::Stop);
    }
}

fn run(inbox: &Receiver<Work>, outbox: &Sender<StreamEvents>, wakeup: &OwnedFd) {
    let mut runner = Runner::default();
    let mut unannounced = 0;
    loop {
        match inbox.try_recv() {
            Ok(Work::Commands(commands)) => {
                for (command, bytes) in commands.iter() {
                    runner.handle(command, bytes, clock::now());
                }
            }
            Ok(Work::Profiles(profiles)) => runner.set_profiles(profiles),
            Ok(Work::Stop) | Err(TryRecvError::Disconnected) => return,
            // The channel's own wait would spin first, which costs as much as several checks.
            Err(TryRecvError::Empty) => match runner.next_timer() {
                Some(due) => thread::park_timeout(due.since(clock::now())),
                None => thread::park(),
            },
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
