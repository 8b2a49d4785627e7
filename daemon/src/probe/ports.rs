//! The monitor ports, as the probe thread reads and writes them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use evpulse_ebpf::{Tap, TapWriter};
use evpulse_engine::{Time, Vni};
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::clock;

/// The kernel does not announce a change of a port's RPS.
const READ_RPS_EVERY: Duration = Duration::from_secs(1);

pub struct Ports {
    /// It says which of them have frames.
    pub epoll: OwnedFd,
    taps: BTreeMap<Vni, Port>,
    /// Without it, each frame is written at once.
    writer: Option<TapWriter>,
    /// A queued frame was lost since the last flush.
    lost: bool,
}

pub struct Port {
    pub tap: Arc<Tap>,
    /// How often frames were left unread, to give other tenants their turn.
    pub backlogs: u64,
    /// Whether it took its last frame. If not, the next is written at once, since a loss that shows
    /// only in a flush excuses the probes of every tenant in that batch.
    is_up: bool,
    /// Whether it had RPS when that was last read.
    had_rps: bool,
    read_rps_at: Time,
}

impl Port {
    pub fn has_rps(&mut self) -> bool {
        let now = clock::now();
        if self.read_rps_at <= now {
            (self.had_rps, self.read_rps_at) = (self.tap.has_rps(), now + READ_RPS_EVERY);
        }
        self.had_rps
    }
}

fn log_single_writes(error: &io::Error) {
    tracing::info!(%error, "io_uring cannot be used, so probes in port mode cost more");
}

impl Ports {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            taps: BTreeMap::new(),
            writer: TapWriter::new().inspect_err(log_single_writes).ok(),
            lost: false,
        })
    }

    pub fn open(&mut self, vni: Vni, tap: Tap) {
        let key = EventData::new_u64(vni.get().into());
        if let Err(error) = epoll::add(&self.epoll, &tap, key, EventFlags::IN) {
            tracing::error!(%vni, %error, "cannot watch the monitor port");
        }
        let port = Port {
            tap: Arc::new(tap),
            backlogs: 0,
            is_up: false,
            had_rps: false,
            read_rps_at: Time::ZERO,
        };
        self.taps.insert(vni, port);
    }

    /// Sends what is queued for the port, and gives it up.
    pub fn remove(&mut self, vni: Vni) -> Option<Port> {
        self.write_queued();
        let port = self.taps.remove(&vni)?;
        let _ = epoll::delete(&self.epoll, &port.tap);
        Some(port)
    }

    pub fn get_mut(&mut self, vni: Vni) -> Option<&mut Port> {
        self.taps.get_mut(&vni)
    }

    /// Sends or queues a frame; false if it was lost.
    pub fn send(&mut self, vni: Vni, frame: &[u8]) -> bool {
        if self.writer.as_ref().is_some_and(TapWriter::is_full) {
            self.write_queued();
        }
        let Some(port) = self.taps.get_mut(&vni) else {
            return false;
        };
        match &mut self.writer {
            Some(writer) if port.is_up => writer.push(&port.tap, frame),
            _ => port.is_up = port.tap.send(frame).is_ok(),
        }
        port.is_up
    }

    pub fn write_queued(&mut self) {
        let Some(writer) = &mut self.writer else {
            return;
        };
        let written = writer.flush(|tap| {
            self.lost = true;
            let mut ports = self.taps.values_mut();
            if let Some(port) = ports.find(|port| port.tap.index() == tap.index()) {
                port.is_up = false;
            }
        });
        if let Err(error) = written {
            log_single_writes(&error);
            (self.writer, self.lost) = (None, true);
        }
    }

    /// Sends the queued frames; false if any was lost since the last flush.
    pub fn flush(&mut self) -> bool {
        self.write_queued();
        !std::mem::take(&mut self.lost)
    }
}

#[cfg(test)]
mod tests {
    use evpulse_engine::{Mac, Source};
    use evpulse_lab::Lab;

    use super::*;

    #[test]
    fn a_port_that_goes_down_spoils_one_flush_and_then_refuses_at_once() -> anyhow::Result<()> {
        let lab = Lab::simulated()?;
        let netns = lab.host(1).netns();
        let source = Source {
            mac: Mac([2, 0, 0, 0, 0, 1]),
            ipv4: None,
            ipv6: None,
        };
        let (vni, frame) = (Vni::new(1)?, [0; 60]);
        let mut ports = Ports::new()?;
        ports.open(vni, netns.enter(|| Ok(Tap::open("monitor", &source)?))?);

        for _ in 0..2 {
            netns.ip("link set monitor up")?;
            assert!(ports.send(vni, &frame) && ports.send(vni, &frame) && ports.flush());

            netns.ip("link set monitor down")?;
            assert!(ports.send(vni, &frame), "the frame is only queued");
            assert!(!ports.flush());
            assert!(!ports.send(vni, &frame));
            assert!(ports.flush(), "other tenants' probes count again");
        }
        Ok(())
    }
}
