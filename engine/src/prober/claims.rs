//! What follows when another station uses an address of a source that is advertised.
//!
//! One packet does not show that anybody holds the address, so the prober asks, and goes on probing
//! meanwhile. If somebody does, the node withdraws the source. If nobody does, the prober announces
//! the address, since the packet may have changed the backends' neighbour caches. RFC 5227 2.4 would
//! announce without asking, which takes the address from a station that holds it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use super::Prober;
use super::responder::broadcast;
use super::wire::Wire;
use crate::message::{ADDRESS_PROBE_WAITS, Notice};
use crate::packet::{Discovery, Ends};
use crate::{Mac, Time, Vni};

/// An announcement is sent twice, this far apart, in case one is lost.
const ANNOUNCEMENT_SPACING: Duration = Duration::from_millis(250);
/// A tenant's stray packets are reported no more often than this.
const STRAY_REPORT_SPACING: Duration = Duration::from_secs(60);

type SourceAddress = (Vni, IpAddr);

#[derive(Clone, Copy)]
enum ClaimStep {
    /// It has sent this many address probes, and the address was used again after `repeats` of them.
    Asking {
        claimant: Mac,
        sent: usize,
        repeats: usize,
    },
    /// The node has been told of a holder. Further packets are ignored until the wait is over.
    Held,
    /// The second announcement is still to go.
    Announced,
}

/// Each address's step, and when that ends.
#[derive(Default)]
pub struct Claims {
    steps: BTreeMap<SourceAddress, (ClaimStep, Time)>,
    ends: BTreeSet<(Time, SourceAddress)>,
}

impl Claims {
    pub fn earliest(&self) -> Option<Time> {
        self.ends.first().map(|&(end, _)| end)
    }

    /// Whether another station may hold the address.
    pub fn is_contested(&self, address: SourceAddress) -> bool {
        let step = self.steps.get(&address);
        step.is_some_and(|(step, _)| !matches!(step, ClaimStep::Announced))
    }

    fn set(&mut self, address: SourceAddress, step: ClaimStep, end: Time) {
        if let Some((_, old_end)) = self.steps.insert(address, (step, end)) {
            self.ends.remove(&(old_end, address));
        }
        self.ends.insert((end, address));
    }

    fn pop(&mut self, now: Time) -> Option<(SourceAddress, ClaimStep)> {
        self.earliest().filter(|&end| end <= now)?;
        let (_, address) = self.ends.pop_first()?;
        Some((address, self.steps.remove(&address)?.0))
    }
}

impl Prober {
    /// Takes a `message` that another MAC sent from an address of the source, which has the MAC `own`.
    pub(super) fn take_claim(
        &mut self,
        (vni, own): (Vni, Mac),
        message: Discovery,
        now: Time,
        wire: &mut impl Wire,
    ) {
        let (claimant, ip) = message.speaker();
        let address = (vni, ip);
        match self.claims.steps.get_mut(&address) {
            None | Some((ClaimStep::Announced, _)) => {
                self.ask_holder(address, claimant, 0, 0, now, wire)
            }
            Some((ClaimStep::Held, _)) => {}
            Some((ClaimStep::Asking { sent, repeats, .. }, end)) => {
                // A holder that answers no address probe still shows by speaking after each.
                *repeats += usize::from(*repeats + 1 == *sent);
                if answers_probe(message, own) || *repeats == ADDRESS_PROBE_WAITS.len() {
                    let end = *end;
                    self.claims.set(address, ClaimStep::Held, end);
                    (self.outbox).notice(Notice::AddressConflict(vni, Some(ip), claimant));
                }
            }
        }
    }

    /// Takes the steps whose wait is over.
    pub(super) fn advance_claims(&mut self, now: Time, wire: &mut impl Wire) {
        while let Some((address, step)) = self.claims.pop(now) {
            match step {
                ClaimStep::Asking {
                    claimant,
                    sent,
                    repeats,
                } if sent < ADDRESS_PROBE_WAITS.len() => {
                    self.ask_holder(address, claimant, sent, repeats, now, wire);
                }
                ClaimStep::Asking { claimant, .. } => {
                    self.announce(address, now, wire);
                    self.report_stray(address, claimant, now);
                }
                ClaimStep::Announced => self.send_for(address, announcement, now, wire),
                ClaimStep::Held => {}
            }
        }
    }

    pub(super) fn announce_source(&mut self, vni: Vni, now: Time, wire: &mut impl Wire) {
        let source = self.tenants.get(&vni).map(|it| it.settings.source);
        for ip in source.iter().flat_map(|source| source.ips()) {
            self.announce((vni, ip), now, wire);
        }
    }

    fn ask_holder(
        &mut self,
        address: SourceAddress,
        claimant: Mac,
        sent: usize,
        repeats: usize,
        now: Time,
        wire: &mut impl Wire,
    ) {
        if let Some(tenant) = self.tenants.get_mut(&address.0) {
            tenant.strays.claimant = Some(claimant);
        }
        let end = now + ADDRESS_PROBE_WAITS[sent];
        self.send_for(address, Discovery::probe, end, wire);
        let step = ClaimStep::Asking {
            claimant,
            sent: sent + 1,
            repeats,
        };
        self.claims.set(address, step, end);
    }

    fn announce(&mut self, address: SourceAddress, now: Time, wire: &mut impl Wire) {
        self.send_for(address, announcement, now, wire);
        (self.claims).set(address, ClaimStep::Announced, now + ANNOUNCEMENT_SPACING);
    }

    /// Broadcasts a message about the address, unless the source has been withdrawn. Replies may go
    /// to the claimant until the announcement, so probes sent up to `excused_until` are not blamed.
    fn send_for(
        &mut self,
        (vni, ip): SourceAddress,
        message: fn(Mac, IpAddr) -> Discovery,
        excused_until: Time,
        wire: &mut impl Wire,
    ) {
        let tenant = self.tenants.get_mut(&vni);
        if let Some(tenant) = tenant.filter(|it| it.is_probing() && it.settings.source.has(ip)) {
            tenant.strays.extend(excused_until);
            let message = message(tenant.settings.source.mac, ip);
            broadcast(vni, &tenant.settings, message, wire);
        }
    }

    fn report_stray(&mut self, (vni, ip): SourceAddress, claimant: Mac, now: Time) {
        let tenant = self.tenants.get_mut(&vni);
        if let Some(tenant) = tenant.filter(|it| it.next_stray_report <= now) {
            tenant.next_stray_report = now + STRAY_REPORT_SPACING;
            self.outbox.notice(Notice::StrayClaim(vni, ip, claimant));
        }
    }
}

/// Whether the message is the answer to an address probe from the MAC `own`.
fn answers_probe(message: Discovery, own: Mac) -> bool {
    let Discovery::Advertisement { ends, .. } = message else {
        return false;
    };
    ends.to() == Discovery::probe(own, ends.from()).speaker().1
}

/// Tells every station that `mac` has `ip` (RFC 5227 2.3, RFC 4861 7.2.6).
pub(super) fn announcement(mac: Mac, ip: IpAddr) -> Discovery {
    match ip {
        // Linux lets no other kind of ARP replace an entry that changed within the last second.
        IpAddr::V4(ip) => Discovery::Solicitation {
            mac,
            ends: Ends::V4(ip, ip),
        },
        IpAddr::V6(ip) => {
            Discovery::answer(mac, Ends::V6(ip, Ipv6Addr::UNSPECIFIED), Mac::BROADCAST)
        }
    }
}
