//! Source ports and sequence numbers.
//!
//! Time is cut into slots of about 2 ms, and a probe's source port follows from its slot. A backend
//! gets at most one probe a slot, so a 4-tuple comes round again only after 135 s, whether or not
//! the daemon restarted in between. The sequence number is a keyed hash of backend and slot, so a
//! reply can be recognised as genuine long after its probe was forgotten.

use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::time::Duration;

use siphasher::sip::SipHasher13;

use crate::{PROBE_PORTS, Time, Vni};

pub type Slot = u64;

const SLOT_BITS: u32 = 21;
const PORTS: u64 = (*PROBE_PORTS.end() - *PROBE_PORTS.start()) as u64 + 1;

/// Monitors that share a backend may use slots this far ahead of the clock.
pub const RUN_AHEAD: Slot = 32;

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

    pub fn sequence(&self, vni: Vni, backend: SocketAddr, slot: Slot) -> u32 {
        self.hash(vni, backend, slot) as u32
    }

    /// A port that neither the clock nor the sequence number gives away.
    pub fn secret_port(&self, vni: Vni, backend: SocketAddr, slot: Slot) -> u16 {
        Self::port(self.hash(vni, backend, slot) >> u32::BITS)
    }

    #[inline]
    fn hash(&self, vni: Vni, backend: SocketAddr, slot: Slot) -> u64 {
        let mut hasher = SipHasher13::new_with_key(&self.key);
        match backend {
            SocketAddr::V4(backend) => hasher.write(&backend.ip().octets()),
            SocketAddr::V6(backend) => hasher.write(&backend.ip().octets()),
        }
        (vni, backend.port(), slot).hash(&mut hasher);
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
