//! Delaying a backend's replies, which needs no netem.

use anyhow::{Context, Result};
use etherparse::{SlicedPacket, TransportSlice};
use evpulse_lab::{Backend, SOURCE_IPS, SOURCE_MAC, WAIT_TIMEOUT, Wire, wait_for};
use evpulse_tests::TcpSegment;

/// Routes a backend's IPv4 replies to the source to an unconnected link, from which the test takes them
/// and sends them on later. They are the kernel's own, from real half-open connections.
pub struct HeldReplies {
    dead_end: Wire,
    onward: Wire,
}

impl HeldReplies {
    pub fn new(backend: &Backend) -> Result<Self> {
        let (netns, mac, [source, _]) = (backend.netns(), backend.mac(), SOURCE_IPS);
        netns.ip(&format!(
            "link add detour up address {mac} type veth peer name dead-end
             link set dead-end up
             neighbour add {source} lladdr {SOURCE_MAC} dev detour"
        ))?;
        netns.run("ethtool -K detour tx off")?;
        let detour = Self {
            dead_end: netns.wire("dead-end")?,
            onward: netns.wire(&backend.interface())?,
        };
        netns.ip(&format!("route add {source} dev detour"))?;
        Ok(detour)
    }

    /// Takes the SYN-ACKs that have been held up so far.
    pub fn take(&self) -> Result<Vec<Vec<u8>>> {
        let mut frames = self.dead_end.frames()?;
        frames.retain(|frame| {
            let transport = SlicedPacket::from_ethernet(frame).map(|packet| packet.transport);
            matches!(transport, Ok(Some(TransportSlice::Tcp(tcp))) if tcp.syn() && tcp.ack())
        });
        Ok(frames)
    }

    /// Waits for a SYN-ACK, and takes it.
    pub fn next(&self) -> Result<Vec<u8>> {
        wait_for("a SYN-ACK", WAIT_TIMEOUT, || {
            self.take()?.pop().context("none has come")
        })
    }

    /// Waits for the SYN-ACK of another probe than `last`, which the kernel may send again.
    pub fn next_after(&self, last: &[u8]) -> Result<Vec<u8>> {
        let port = |frame: &[u8]| TcpSegment::parse(frame).map(|segment| segment.to.port());
        wait_for("another probe's SYN-ACK", WAIT_TIMEOUT, || {
            let newest = self.take()?.into_iter().rfind(|it| port(it) != port(last));
            newest.context("none has come")
        })
    }

    pub fn deliver<'a>(&self, frames: impl IntoIterator<Item = &'a Vec<u8>>) -> Result<()> {
        (frames.into_iter()).try_for_each(|frame| self.onward.send(frame))
    }

    /// Sends on all that has been held up.
    pub fn release(&self) -> Result<()> {
        self.deliver(&self.take()?)
    }
}
