//! Source ports and sequence numbers.
//!
//! Time is cut into slots of about 2 ms, and a probe's source port follows from its slot. A backend
//! gets at most one probe a slot, so a 4-tuple comes round again only after 135 s, whether or not
//! the daemon restarted in between. The sequence number is a keyed hash of backend and slot, so a
//! reply can be recognised as genuine long after its probe was forgotten.
//!
//! ebpf/bpf/token.h computes the same slots and hashes.

use std::hash::Hasher;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use siphasher::sip::SipHasher13;

use crate::{Mac, PROBE_PORTS, Time, Vni};

pub type Slot = u64;

const SLOT_BITS: u32 = 21;
const PORTS: u64 = (*PROBE_PORTS.end() - *PROBE_PORTS.start()) as u64 + 1;

/// Monitors that share a backend may use slots this far ahead of the clock.
pub const RUN_AHEAD: Slot = 32;

/// What a sequence number is a hash of, beside its slot: the filter's `struct reply_origin`.
pub struct Subject([u64; 6]);

impl Subject {
    /// The filter cannot verify such a number, and so leaves the reply to the prober.
    #[inline]
    pub fn backend(vni: Vni, backend: SocketAddr) -> Self {
        Self::new(vni, backend, Mac([0; 6]), ([0; 2], 0))
    }

    /// The filter verifies such a number from a SYN-ACK's own headers, and sends the RST.
    #[inline]
    pub fn origin(vni: Vni, backend: SocketAddr, mac: Mac, vtep: IpAddr) -> Self {
        Self::new(vni, backend, mac, words(vtep))
    }

    #[inline]
    fn new(vni: Vni, backend: SocketAddr, mac: Mac, (vtep, vtep_version): ([u64; 2], u16)) -> Self {
        let (address, ip_version) = words(backend.ip());
        let (mut sender, mut rest) = ([0; 8], [0; 8]);
        sender[..6].copy_from_slice(&mac.0);
        sender[6..].copy_from_slice(&backend.port().to_be_bytes());
        rest[..4].copy_from_slice(&vni.get().to_ne_bytes());
        rest[4..6].copy_from_slice(&ip_version.to_ne_bytes());
        rest[6..].copy_from_slice(&vtep_version.to_ne_bytes());
        let [sender, rest] = [sender, rest].map(u64::from_ne_bytes);
        Self([address[0], address[1], vtep[0], vtep[1], sender, rest])
    }
}

/// An address as the filter holds it, and its IP version.
#[inline]
fn words(ip: IpAddr) -> ([u64; 2], u16) {
    let (bits, version) = match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96, 4),
        IpAddr::V6(ip) => (ip.to_bits(), 6),
    };
    ([(bits >> 64) as u64, bits as u64].map(u64::to_be), version)
}

pub struct Tuples {
    key: [u8; 16],
    epoch: Duration,
}

impl Tuples {
    pub fn new(key: [u8; 16], epoch: Duration) -> Self {
        Self { key, epoch }
    }

    pub fn slot(&self, now: Time) -> Slot {
        (now + self.epoch).nanos() >> SLOT_BITS
    }

    pub fn port(slot: Slot) -> u16 {
        PROBE_PORTS.start() + (slot % PORTS) as u16
    }

    /// The latest slot that can have used `port`.
    pub fn slot_of(&self, port: u16, now: Time) -> Option<Slot> {
        let residue = u64::from(port.checked_sub(*PROBE_PORTS.start())?);
        let latest = self.slot(now) + RUN_AHEAD;
        latest.checked_sub(latest.checked_sub(residue)? % PORTS)
    }

    pub fn sequence(&self, subject: &Subject, slot: Slot) -> u32 {
        self.hash(subject, slot) as u32
    }

    /// A port that neither the clock nor the sequence number gives away.
    pub fn secret_port(&self, vni: Vni, backend: SocketAddr, slot: Slot) -> u16 {
        Self::port(self.hash(&Subject::backend(vni, backend), slot) >> u32::BITS)
    }

    #[inline]
    fn hash(&self, subject: &Subject, slot: Slot) -> u64 {
        let mut hasher = SipHasher13::new_with_key(&self.key);
        for word in subject.0.into_iter().chain([slot]) {
            hasher.write_u64(word.to_le());
        }
        hasher.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_rests_for_130_seconds_even_after_running_ahead() {
        assert!(Duration::from_nanos((PORTS - RUN_AHEAD) << SLOT_BITS).as_secs() >= 130);
    }

    #[test]
    fn a_port_leads_back_to_its_slot_across_the_wrap() {
        let tuples = Tuples::new([0; 16], Duration::from_secs(1000));
        for second in 0..300 {
            let sent = Time::ZERO + Duration::from_secs(second);
            let slot = tuples.slot(sent) + RUN_AHEAD;
            for wait in [0, 1, 129] {
                let now = sent + Duration::from_secs(wait);
                assert_eq!(tuples.slot_of(Tuples::port(slot), now), Some(slot));
            }
        }
    }
}
