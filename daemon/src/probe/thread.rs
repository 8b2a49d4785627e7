//! The probe loop.

use std::io;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use evpulse_config::limits::MAX_TENANTS;
use evpulse_ebpf::{Intake, Resets};
use evpulse_engine::message::ReportBatch;
use evpulse_engine::prober::{Prober, Setup};
use evpulse_engine::stream::Batch;
use evpulse_engine::{Time, Vni};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use smallvec::SmallVec;
use tokio::sync::{Notify, oneshot};

use super::checks::CheckThread;
use super::command::Command;
use super::devices::{Devices, NicQueue};
use crate::clock;

/// Probes sent between two looks at the clock and the rings. Round trips include up to this many
/// frames' time on the way out.
const BATCH: usize = 128;
/// Replies from the NIC carry their time of arrival, so they can wait in their ring for a timer
/// that is this near, which saves a wake-up.
const LINGER: Duration = Duration::from_millis(21);
/// With this many probes in flight, their replies are read together, this long after the last has left.
const FEW_PROBES: usize = 8;
const COLLECT: Duration = Duration::from_millis(20);
/// Frames read from one monitor port in one turn.
const PORT_BUDGET: usize = 256;
/// How long to wait when control has no room for a report batch.
const BACK_OFF: Duration = Duration::from_millis(10);
/// How long a stop waits for connections to close politely.
const STOP_TIMEOUT: Duration = Duration::from_millis(200);
/// A datagram from a backend on this host can be as long as a jumbo frame.
const LONGEST_PORT_FRAME: usize = 9216;

pub struct ProbeLoop {
    prober: Prober,
    checks: CheckThread,
    devices: Devices,
    resets: Option<Resets>,
    commands: Receiver<Command>,
    wakeup: Arc<OwnedFd>,
    report_batches: Sender<ReportBatch>,
    ready_signal: Arc<Notify>,
    /// Frames copied out of a ring, each with its time, so that its socket is free to send their RSTs.
    replies: Batch<Time>,
    port_frame: Vec<u8>,
    /// When a probe last left.
    sent_at: Time,
}

impl ProbeLoop {
    pub fn new(
        setup: Setup,
        commands: Receiver<Command>,
        wakeup: Arc<OwnedFd>,
        report_batches: Sender<ReportBatch>,
        ready_signal: Arc<Notify>,
    ) -> io::Result<Self> {
        Ok(Self {
            prober: Prober::new(setup, clock::now()),
            checks: CheckThread::start(wakeup.clone())?,
            devices: Devices::new()?,
            resets: None,
            commands,
            wakeup,
            report_batches,
            ready_signal,
            replies: Batch::default(),
            port_frame: vec![0; LONGEST_PORT_FRAME],
            sent_at: Time::ZERO,
        })
    }

    pub fn run(mut self) {
        let mut ports_ready = false;
        let mut events = Vec::with_capacity(MAX_TENANTS);
        let answer = loop {
            let now = clock::now();
            if let ControlFlow::Break(answer) = self.take_command(now) {
                break answer;
            }
            self.read_queues(now);
            if ports_ready || self.prober.has_expired(now) {
                self.read_ports(&mut events);
            }
            self.take_stream_events();
            self.expire(now);
            let sent = self.prober.transmit(clock::now(), BATCH, &mut self.devices);
            let intact = self.devices.flush();
            let now = clock::now();
            self.prober.transmitted(now, intact);
            if sent > 0 {
                self.sent_at = now;
            }
            self.send_stream_commands();
            self.report(now);
            ports_ready = self.sleep(now);
        };
        self.prober.stop(&mut self.devices);
        self.close_streams(&mut events);
        drop(self.devices);
        drop(answer);
    }

    /// Passes frames on until the connections have closed.
    fn close_streams(&mut self, events: &mut Vec<epoll::Event>) {
        let deadline = clock::now() + STOP_TIMEOUT;
        loop {
            self.devices.flush();
            self.send_stream_commands();
            if self.prober.active_streams() == 0 || clock::now() >= deadline {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
            self.read_queues(clock::now());
            self.read_ports(events);
            self.take_stream_events();
        }
        self.prober.reset_streams(&mut self.devices);
        self.devices.flush();
    }

    fn take_stream_events(&mut self) {
        while let Some(events) = self.checks.take_events() {
            (self.prober).take_stream_events(&events, clock::now(), &mut self.devices);
        }
    }

    fn send_stream_commands(&mut self) {
        if let Some(commands) = self.prober.stream_commands() {
            self.checks.command(commands);
        }
    }

    /// Carries out one command, if there is one.
    fn take_command(&mut self, now: Time) -> ControlFlow<Option<oneshot::Sender<()>>> {
        let command = match self.commands.try_recv() {
            Ok(command) => command,
            Err(TryRecvError::Empty) => return ControlFlow::Continue(()),
            Err(TryRecvError::Disconnected) => return ControlFlow::Break(None),
        };
        if self.commands.is_empty() {
            self.ready_signal.notify_one();
        }
        let devices = &mut self.devices;
        match command {
            Command::Prober(batch) => {
                for command in batch {
                    self.prober.apply(command, now, devices);
                }
            }
            Command::OpenPort(vni, tap) => devices.ports.open(vni, tap),
            Command::ClosePort(vni) => devices.close_port(vni),
            Command::AddSocket(nic, socket, frames) => {
                devices.queues.push(NicQueue::new(nic, socket, frames));
            }
            Command::CloseNic(nic) => {
                self.read_queues(now);
                self.devices.flush();
                self.devices.close_nic(nic);
            }
            Command::Filter(filter) => (devices.intake, self.resets) = filter.map(|it| *it).unzip(),
            Command::TlsProfiles(profiles) => self.checks.set_profiles(profiles),
            Command::Sync(answer) => {
                devices.ports.write_queued();
                drop(answer);
            }
            Command::Stop(answer) => return ControlFlow::Break(Some(answer)),
        }
        // A probe can draw two replies. With no socket they come by the monitor ports.
        let replies = Some(self.devices.ring_share()).filter(|&share| share > 0);
        (self.prober).limit_batches(replies.unwrap_or(PORT_BUDGET as u32) / 2);
        ControlFlow::Continue(())
    }

    /// Empties each ring of what it held at `now`, however fast it is filling.
    fn read_queues(&mut self, now: Time) {
        if let Some(intake) = &self.devices.intake {
            intake.begin_reading(self.devices.ring_share());
        }
        for queue in 0..self.devices.queues.len() {
            loop {
                self.replies.clear();
                let socket = &mut self.devices.queues[queue].socket;
                let count =
                    socket.receive(BATCH, |frame, stamp| self.replies.push_with(stamp, frame));
                let mut last = Time::ZERO;
                for (&stamp, frame) in self.replies.iter() {
                    // Of two answers to one probe, the first counts.
                    while let Some(reply) =
                        self.resets.as_mut().and_then(|it| it.next_before(stamp))
                    {
                        self.prober.receive_reset(&reply, now, &mut self.devices);
                    }
                    (self.prober).receive_from_nic(frame, stamp, now, &mut self.devices);
                    last = stamp;
                }
                if count < BATCH || last > now {
                    break;
                }
            }
        }
        for reply in self.resets.iter_mut().flatten() {
            self.prober.receive_reset(&reply, now, &mut self.devices);
            if reply.at > now {
                break;
            }
        }
    }

    fn read_ports(&mut self, events: &mut Vec<epoll::Event>) {
        let ready = rustix::buffer::spare_capacity(events);
        if epoll::wait(&self.devices.ports.epoll, ready, Some(&Timespec::default())).is_err() {
            return;
        }
        for event in events.drain(..) {
            if let Ok(vni) = Vni::new(event.data.u64() as u32) {
                self.read_port(vni);
            }
        }
    }

    fn read_port(&mut self, vni: Vni) {
        let Some(tap) = self.devices.ports.get_mut(vni).map(|port| port.tap.clone()) else {
            return;
        };
        for _ in 0..PORT_BUDGET {
            match tap.receive(&mut self.port_frame) {
                Ok(Some(length)) => {
                    let (frame, now) = (&self.port_frame[..length], clock::now());
                    self.prober
                        .receive_from_port(vni, frame, now, &mut self.devices);
                }
                Ok(None) => return,
                // The device was deleted. Control learns of that by netlink.
                Err(_) => {
                    drop(tap);
                    return self.devices.close_port(vni);
                }
            }
        }
        if let Some(port) = self.devices.ports.get_mut(vni) {
            port.backlogs += 1;
        }
    }

    fn expire(&mut self, now: Time) {
        if !self.prober.has_expired(now) {
            return;
        }
        let queues = self.devices.queues.iter();
        let mut shared: u64 = queues.filter_map(|queue| queue.socket.losses().ok()).sum();
        shared += self.devices.intake.as_ref().map_or(0, Intake::unbound);
        self.prober.expire(now, &mut self.devices, |devices, vni| {
            let port = devices.ports.get_mut(vni);
            let port = port.map_or(0, |port| port.backlogs + port.tap.overflows());
            shared
                + port
                + devices
                    .intake
                    .as_ref()
                    .map_or(0, |intake| intake.rate_limited(vni))
        });
    }

    fn report(&mut self, now: Time) {
        if !self.report_batches.is_full()
            && let Some(report_batch) = self.prober.report_batch(now)
            && self.report_batches.try_send(report_batch).is_ok()
        {
            self.ready_signal.notify_one();
        }
    }

    /// Waits for the next thing to do, and says whether a monitor port has frames.
    fn sleep(&mut self, now: Time) -> bool {
        let timer = self.prober.next_timer();
        let mut wake = self.prober.next_wake();
        if self.report_batches.is_full() {
            wake = timer.unwrap_or(now + BACK_OFF).min(now + BACK_OFF);
        }
        if !self.commands.is_empty() {
            wake = now;
        }
        let queues = &self.devices.queues;
        // A UDP check can draw two replies. A stream can draw a window of four segments, which get
        // three quarters of the share.
        let expected = 2 * self.prober.in_flight() + 6 * self.prober.active_streams();
        let fits = expected < self.devices.ring_share() as usize;
        let linger = match self.prober.patience() {
            _ if !fits => false,
            // The replies to a large batch would each wake it.
            None if self.prober.in_flight() >= FEW_PROBES && now < self.sent_at + COLLECT => {
                wake = wake.min(self.sent_at + COLLECT);
                true
            }
            None => wake <= now + LINGER,
            Some(Duration::ZERO) => false,
            Some(patience) => {
                wake = wake.min(now + patience);
                true
            }
        };

        let mut watched = SmallVec::<[PollFd<'_>; 131]>::new();
        watched.push(PollFd::new(&self.wakeup, PollFlags::IN));
        watched.push(PollFd::new(&self.devices.ports.epoll, PollFlags::IN));
        let awaits_replies = !linger && wake > now;
        if let Some(resets) = &self.resets {
            resets.set_wakeup(awaits_replies);
        }
        if awaits_replies {
            let sockets = queues.iter().map(|queue| &queue.socket);
            watched.extend(sockets.map(|socket| PollFd::new(socket, PollFlags::IN)));
            watched.extend((self.resets.as_ref()).map(|ring| PollFd::new(ring, PollFlags::IN)));
        }
        let timeout = Timespec::try_from(wake.since(now)).unwrap_or_default();
        // An interrupted wait is only an early turn of the loop.
        let _ = poll(&mut watched, Some(&timeout));
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        }
        !watched[1].revents().is_empty()
    }
}
