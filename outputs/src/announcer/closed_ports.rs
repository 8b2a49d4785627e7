//! Keeps an announced address from reaching the host's own services, where nftables alone balances.
//!
//! Connections to a frontend are translated before the input hook, so the table `inet evpulse_vips`
//! drops all that arrives there but ICMP and replies: the host's own connections to the address come
//! from it too. An element outlasts its address by seconds only, so that the table cannot stand in the
//! way of whoever has the address next.

use std::array;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evpulse_engine::{Interface, Time};

use crate::nftables::kernel::{Changes, Definition, Element, INET, Kernel, TableId};
use crate::nftables::nft;

const TABLE: TableId = TableId {
    family: INET,
    name: "evpulse_vips",
};
/// In the order of [`Scoped::set`].
const SETS: [&str; 4] = ["main4", "main6", "vrf4", "vrf6"];
/// It keeps the elements of an earlier run. In a VRF the input hook sees the VRF's device. It goes by
/// its name, since a saved ruleset with an index cannot be loaded while that device is absent.
const SCRIPT: &str = r#"
table inet evpulse_vips {
    set main4 { type ipv4_addr; flags timeout; }
    set main6 { type ipv6_addr; flags timeout; }
    set vrf4 { type ifname . ipv4_addr; flags timeout; }
    set vrf6 { type ifname . ipv6_addr; flags timeout; }
    chain input { type filter hook input priority -10; policy accept; }
}
flush chain inet evpulse_vips input
table inet evpulse_vips {
    chain input {
        meta l4proto { icmp, ipv6-icmp } accept
        ct direction reply accept
        iifname . ip daddr @vrf4 drop
        iifname . ip6 daddr @vrf6 drop
        meta iifkind "vrf" accept
        ip daddr @main4 drop
        ip6 daddr @main6 drop
    }
}
"#;

/// An element is written to outlast its order by the first, and again when less than the second is left.
const MARGIN: Duration = Duration::from_secs(8);
const LEAST_MARGIN: Duration = Duration::from_secs(3);
/// The table is read back this often, or less often if that takes more than 1 part in `AUDIT_SHARE` of a core.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1);
const AUDIT_SHARE: u32 = 100;
const LONGEST_AUDIT_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// An interface's name as nftables keys it, padded with zeros.
type InterfaceName = [u8; 16];

/// An address in a VRF, or in the main table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scoped {
    vrf: Option<InterfaceName>,
    ip: IpAddr,
}

impl Scoped {
    pub fn new(vrf: Option<&Interface>, ip: IpAddr) -> Self {
        let padded =
            |it: &Interface| array::from_fn(|at| *it.name.as_bytes().get(at).unwrap_or(&0));
        let vrf = vrf.map(padded);
        Self { vrf, ip }
    }

    fn set(self) -> usize {
        2 * usize::from(self.vrf.is_some()) + usize::from(self.ip.is_ipv6())
    }

    fn element(self, timeout: Option<Duration>) -> Element {
        let mut key = Vec::from_iter(self.vrf.into_iter().flatten());
        match self.ip {
            IpAddr::V4(ip) => key.extend(ip.octets()),
            IpAddr::V6(ip) => key.extend(ip.octets()),
        }
        Element {
            timeout,
            ..Element::new(key, None)
        }
    }

    fn of_key(key: &[u8]) -> Option<Self> {
        let (vrf, ip) = match key.len() {
            4 | 16 => (None, key),
            _ => key.split_first_chunk().map(|(vrf, ip)| (Some(*vrf), ip))?,
        };
        let ipv4 = <[u8; 4]>::try_from(ip).map(IpAddr::from);
        Some(Self {
            vrf,
            ip: ipv4.or(<[u8; 16]>::try_from(ip).map(IpAddr::from)).ok()?,
        })
    }
}

/// Addresses, each with when it ends, if ever.
pub type Leases = BTreeMap<Scoped, Option<Time>>;

struct Loaded {
    kernel: Kernel,
    definition: Definition,
    elements: Leases,
}

#[derive(Default)]
pub struct ClosedPorts {
    loaded: Option<Loaded>,
    /// Whether the kernel is known to have no table.
    is_removed: bool,
    next_audit: Time,
    /// The last failure, and when to try again.
    failure: Option<(String, Time)>,
}

impl ClosedPorts {
    /// Closes the ports of `wanted`, and opens those of other addresses that are not `held`.
    pub fn close(&mut self, wanted: &Leases, held: &BTreeSet<IpAddr>, now: Time) {
        if wanted.is_empty() && self.loaded.is_none() {
            // An earlier run's elements go with its addresses.
            if held.is_empty() {
                self.open_all();
            }
            return;
        }
        if (self.failure.as_ref()).is_some_and(|it| now < it.1) {
            return;
        }
        self.is_removed = false;
        let written = self.write(wanted, held, now).map_err(|error| {
            let cause = format!(
                "cannot write the nftables table inet {}: {error:#}",
                TABLE.name
            );
            let text = format!("the host's own services can be reached at this address: {cause}");
            if self.failure() != Some(&text) {
                tracing::error!("{cause}");
            }
            (text, now + RETRY_INTERVAL)
        });
        self.failure = written.err();
    }

    pub fn failure(&self) -> Option<&String> {
        self.failure.as_ref().map(|it| &it.0)
    }

    /// Deletes the table. It is tried once, since a kernel without nftables has none.
    pub fn open_all(&mut self) {
        if !self.is_removed {
            *self = Self::default();
            self.is_removed = true;
            remove().unwrap_or_else(|error| tracing::debug!("{error:#}"));
        }
    }

    fn write(&mut self, wanted: &Leases, held: &BTreeSet<IpAddr>, now: Time) -> Result<()> {
        let mut loaded = match self.loaded.take() {
            Some(loaded) if now < self.next_audit => loaded,
            old => {
                let start = Instant::now();
                let audited = old.map(|it| it.audit(now)).transpose()?.flatten();
                let pause = start.elapsed() * AUDIT_SHARE;
                self.next_audit = now + pause.clamp(AUDIT_INTERVAL, LONGEST_AUDIT_INTERVAL);
                audited.map_or_else(|| Loaded::load(now), Ok)?
            }
        };
        loaded.update(wanted, held, now)?;
        self.loaded = Some(loaded);
        Ok(())
    }
}

impl Loaded {
    fn load(now: Time) -> Result<Self> {
        let mut kernel = Kernel::open_table(TABLE)?;
        if nft::run(SCRIPT).is_err() {
            // Somebody may have given a part of it another type.
            kernel.delete_table()?;
            nft::run(SCRIPT)?;
        }
        Ok(Self {
            definition: kernel.definition()?,
            elements: elements(&mut kernel, now)?,
            kernel,
        })
    }

    /// `None` if somebody has changed its rules.
    fn audit(mut self, now: Time) -> Result<Option<Self>> {
        if self.kernel.definition()? != self.definition {
            return Ok(None);
        }
        self.elements = elements(&mut self.kernel, now)?;
        Ok(Some(self))
    }

    fn update(&mut self, wanted: &Leases, held: &BTreeSet<IpAddr>, now: Time) -> Result<()> {
        let mut changes: [Changes; 4] = Default::default();
        let is_unwanted =
            |it: &Scoped, _: &mut _| !wanted.contains_key(it) && !held.contains(&it.ip);
        for (address, _) in self.elements.extract_if(.., is_unwanted) {
            changes[address.set()].revive.push(address.element(None));
        }
        let is_due = |(address, until): (&Scoped, &Option<Time>)| match (
            self.elements.get(address),
            until,
        ) {
            (Some(None), None) => false,
            (Some(&Some(end)), &Some(until)) => end < until + LEAST_MARGIN,
            _ => true,
        };
        // All are renewed together, which takes fewer transactions.
        let is_any_due = wanted.iter().any(is_due);
        for (&address, until) in wanted.iter().filter(|_| is_any_due) {
            let (end, changes) = (until.map(|it| it + MARGIN), &mut changes[address.set()]);
            changes.revive.push(address.element(None));
            changes
                .add
                .push(address.element(end.map(|it| it.since(now))));
            self.elements.insert(address, end);
        }
        if changes.iter().all(|it| it.revive.is_empty()) {
            return Ok(());
        }
        Ok(self
            .kernel
            .change_sets(&Vec::from_iter(SETS.into_iter().zip(&changes)))?)
    }
}

fn elements(kernel: &mut Kernel, now: Time) -> Result<Leases> {
    let mut leases = Leases::new();
    for set in SETS {
        let lease = |it: Element| Some((Scoped::of_key(&it.key)?, it.timeout.map(|it| now + it)));
        leases.extend(kernel.elements(set)?.into_iter().filter_map(lease));
    }
    Ok(leases)
}

pub fn remove() -> Result<()> {
    let deleted = Kernel::open_table(TABLE).and_then(|mut it| it.delete_table());
    deleted.with_context(|| format!("cannot delete the nftables table inet {}", TABLE.name))
}
