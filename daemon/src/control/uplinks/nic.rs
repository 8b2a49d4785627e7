//! One NIC: a socket on each receive queue, and the filter in front of them.

use evpulse_ebpf::{
    AttachMode, Error, Filter, Socket, SocketOptions, other_xdp_users, receive_queues,
};
use evpulse_engine::{Nic, Time};

use super::LONGEST_RETRY;
use crate::clock;
use crate::control::backoff::Backoff;
use crate::probe::{Command, Probe};

/// Receive frames for a whole NIC, and the bounds for one queue.
const RX_FRAMES: u32 = 8192;
const RX_FRAMES_PER_QUEUE: (u32, u32) = (512, 4096);
const TX_FRAMES: u32 = 256;
/// A daemon that has just died holds its program and queues for a moment: these tries span 1.6 s.
const TRIES_WHILE_TAKEN: u32 = 6;

pub struct Uplink {
    pub nic: Nic,
    /// The queues that have a registered socket; none if the filter is not attached.
    pub queues: u32,
    pub problem: Option<String>,
    /// The problem may yet prove to be the last daemon's leaving.
    pub settling: bool,
    backoff: Backoff,
}

impl Uplink {
    pub fn new(nic: Nic) -> Self {
        Self {
            nic,
            queues: 0,
            problem: None,
            settling: true,
            backoff: Backoff::default(),
        }
    }

    pub fn is_covered(&self) -> bool {
        self.queues > 0 && self.problem.is_none()
    }

    pub fn retry_at(&self) -> Option<Time> {
        self.problem.as_ref().map(|_| self.backoff.until())
    }

    /// Covers the queues that are not, and says whether there were any.
    pub fn cover(
        &mut self,
        filter: &mut Filter,
        mode: AttachMode,
        zero_copy: bool,
        probe: &mut Probe,
    ) -> bool {
        let (now, before) = (clock::now(), self.queues);
        if now < self.backoff.until() {
            return false;
        }
        let name = self.nic.name.clone();
        match self.extend(filter, mode, zero_copy, probe) {
            Ok(()) => {
                (self.problem, self.settling, self.backoff) = Default::default();
                if self.queues > before {
                    tracing::info!(nic = name, queues = self.queues, "filter attached");
                }
            }
            Err(error) => {
                let taken = matches!(
                    error.downcast_ref(),
                    Some(Error::Busy { .. } | Error::Occupied { .. })
                );
                let was_settling = self.settling;
                self.settling &= taken && self.backoff.failures() < TRIES_WHILE_TAKEN;
                let problem = format!("{error:#}");
                let known = |old: &String| old.starts_with(&problem);
                if self.settling {
                    self.problem = Some(problem);
                } else if was_settling || !self.problem.as_ref().is_some_and(known) {
                    let problem = problem + &holders(&error);
                    tracing::warn!(nic = name, "no XDP: {problem}");
                    self.problem = Some(problem);
                }
                self.backoff.fail(now, LONGEST_RETRY);
            }
        }
        self.queues > before
    }

    fn extend(
        &mut self,
        filter: &mut Filter,
        mode: AttachMode,
        zero_copy: bool,
        probe: &mut Probe,
    ) -> anyhow::Result<()> {
        let index = self.nic.index;
        // Attaching can itself add queues, so count again until none is left.
        while let count = receive_queues(index)?
            && count > self.queues
        {
            let (fewest, most) = RX_FRAMES_PER_QUEUE;
            let rx_frames = (RX_FRAMES / count).clamp(fewest, most).next_power_of_two();
            let bind = |queue| {
                let tx_frames = if queue == 0 { TX_FRAMES } else { 0 };
                Socket::bind(
                    index,
                    queue,
                    SocketOptions {
                        rx_frames,
                        tx_frames,
                        zero_copy,
                    },
                )
            };
            // Sockets come first: attaching can reset a NIC, so it is not done only to be undone.
            let sockets: Vec<_> = (self.queues..count).map(bind).collect::<Result<_, _>>()?;
            filter.attach(index, self.nic.software, mode)?;
            for socket in sockets {
                filter.register(index, self.queues, &socket)?;
                probe.send(Command::AddSocket(index, Box::new(socket), rx_frames));
                self.queues += 1;
            }
        }
        Ok(())
    }
}

/// Who may hold the queue, if that is what `error` is about.
fn holders(error: &anyhow::Error) -> String {
    let busy = matches!(error.downcast_ref(), Some(Error::Busy { .. }));
    match busy.then(other_xdp_users).filter(|users| !users.is_empty()) {
        Some(users) => format!("; AF_XDP is in use by {}", users.join(", ")),
        None => String::new(),
    }
}
