//! The mistakes in load balancers that the Southbound database shows, and their warnings.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use evpulse_config::Ovn;
use evpulse_engine::{Time, excerpt};

use super::balancers::Vip;
use super::replica::Replica;
use super::row::{Protocol, Row, Service};
use super::survey::Survey;
use crate::output::Clock;

/// One change may take several transactions, so a mistake must last this long to be one.
const WARN_AFTER: Duration = Duration::from_secs(10);
const SHORTEST_REST: Duration = Duration::from_millis(500);
/// A search holds statuses up, so the rest after it is this many times as long as it was.
const REST_FACTOR: u32 = 20;
/// Of each kind of mistake, this many get a warning each.
const SHOWN_OF_A_KIND: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Mistake {
    /// The other rows cannot be read, so the next two cannot be found.
    Unsurveyed {
        cause: String,
    },
    UnknownZone {
        zone: String,
        backend: SocketAddr,
    },
    NoRow {
        zone: String,
        vip: SocketAddr,
        backend: SocketAddr,
    },
    NoVip {
        zone: String,
        backend: SocketAddr,
    },
    StillLocal {
        zone: String,
        backend: SocketAddr,
    },
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unsurveyed { cause } => write!(
                f,
                "missing mappings and misspelt zones get no warning, since the Service_Monitor rows \
                 outside evpulse's zones cannot be read: {cause}"
            ),
            Self::UnknownZone { zone, backend } => write!(
                f,
                "nothing checks zone {:?}, to which backends such as {backend} are mapped: no evpulse \
                 writes it, and it is not known as an availability zone; correct the zone in \
                 ip_port_mappings",
                excerpt(zone)
            ),
            Self::NoRow { zone, vip, backend } => write!(
                f,
                "zone {zone:?}: backend {backend} of VIP {vip} has no health check, so OVN sends it \
                 nothing; if it is in the fabric, map it to NAME:SOURCE_IP:{zone} in ip_port_mappings"
            ),
            Self::NoVip { zone, backend } => write!(
                f,
                "zone {zone:?}: backend {backend} is behind no VIP in the Southbound database; add its \
                 load balancer to a router or a switch"
            ),
            Self::StillLocal { zone, backend } => write!(
                f,
                "zone {zone:?}: backend {backend} is still checked by OVN itself, since its row was made \
                 before its mapping had the zone; give it another name in ip_port_mappings"
            ),
        }
    }
}

#[derive(Default)]
pub struct Mistakes {
    /// What the last search found in the replica. It is `None` once that has changed.
    found: Option<BTreeSet<Mistake>>,
    /// What that search took to be checked elsewhere.
    checked_elsewhere: Option<Arc<HashSet<Service>>>,
    first_seen: BTreeMap<Mistake, Time>,
    next_search: Time,
    warnings: Vec<String>,
}

impl Mistakes {
    /// More than statuses have changed in the replica.
    pub fn on_redefined(&mut self) {
        self.found = None;
    }

    pub fn warnings(
        &mut self,
        replica: &Replica,
        sections: &[Ovn],
        survey: &Survey,
        clock: Clock,
    ) -> &[String] {
        let now = clock();
        if now >= self.next_search {
            self.search(replica, sections, survey, now);
            self.next_search = now + SHORTEST_REST.max(clock().since(now) * REST_FACTOR);
        }
        &self.warnings
    }

    fn search(&mut self, replica: &Replica, sections: &[Ovn], survey: &Survey, now: Time) {
        let (elsewhere, of_survey) = match survey.clone() {
            Survey::Pending => (None, Vec::new()),
            Survey::Failed(cause) => (None, vec![Mistake::Unsurveyed { cause }]),
            Survey::Done {
                checked_elsewhere,
                unknown_zones,
            } => {
                let zones = unknown_zones.into_iter();
                let zones = zones.map(|(zone, backend)| Mistake::UnknownZone { zone, backend });
                (Some(checked_elsewhere), zones.collect())
            }
        };
        if elsewhere.as_ref().map(Arc::as_ptr) != self.checked_elsewhere.as_ref().map(Arc::as_ptr) {
            (self.found, self.checked_elsewhere) = (None, elsewhere);
        }
        let elsewhere = self.checked_elsewhere.as_deref();
        let found = self
            .found
            .get_or_insert_with(|| find(replica, sections, elsewhere));
        let since = |it: Mistake| {
            let since = self.first_seen.get(&it).copied().unwrap_or(now);
            (it, since)
        };
        self.first_seen = found.iter().cloned().chain(of_survey).map(since).collect();

        let lasting = self
            .first_seen
            .iter()
            .filter(|it| now.since(*it.1) >= WARN_AFTER);
        let lasting = Vec::from_iter(lasting.map(|it| it.0));
        let kinds =
            lasting.chunk_by(|a, b| std::mem::discriminant(*a) == std::mem::discriminant(*b));
        let shown = kinds.flat_map(|kind| kind.iter().take(SHOWN_OF_A_KIND));
        self.warnings = shown.map(ToString::to_string).collect();
        let more = lasting.len() - self.warnings.len();
        (self.warnings).extend(
            (more > 0).then(|| format!("OVN's load balancers have {more} more such mistakes")),
        );
    }
}

/// A row of one of our zones.
struct OwnRow<'a> {
    zone: &'a String,
    row: &'a Row,
    service: Service,
}

fn find(
    replica: &Replica,
    sections: &[Ovn],
    elsewhere: Option<&HashSet<Service>>,
) -> BTreeSet<Mistake> {
    let own = replica.rows.values().filter_map(|row| {
        let zone = &sections.iter().find(|it| row.is_in(&it.zone))?.zone;
        // No load balancer has a row for ICMP.
        let service = row.service().ok().filter(|it| it.0 != Protocol::Icmp)?;
        Some(OwnRow { zone, row, service })
    });
    let own = Vec::from_iter(own);
    let unlisted = own
        .iter()
        .filter(|it| replica.listings.of_row(it.row, it.service).next().is_none());
    let unlisted = unlisted.map(|it| Mistake::NoVip {
        zone: it.zone.clone(),
        backend: it.service.1,
    });
    let unmapped = elsewhere.map(|elsewhere| without_row(replica, &own, elsewhere));
    let local = replica.rows.values().filter_map(|row| {
        let section = sections.iter().find(|it| row.is_local_despite(&it.zone))?;
        Some(Mistake::StillLocal {
            zone: section.zone.clone(),
            backend: row.service().ok()?.1,
        })
    });
    let unmapped = unmapped.into_iter().flatten();
    unlisted.chain(unmapped).chain(local).collect()
}

/// The backends that have no row though their VIP is checked.
///
/// The database does not say which VIPs are checked. A row shows only that one of those that list
/// its backend is, so a backend is reported only if all of these list it and have no row for it.
fn without_row(
    replica: &Replica,
    own: &[OwnRow<'_>],
    elsewhere: &HashSet<Service>,
) -> Vec<Mistake> {
    let listings = |it: &OwnRow<'_>| replica.listings.of_row(it.row, it.service);
    let with_row: HashSet<_> = own.iter().flat_map(listings).collect();
    let mut lacking = HashMap::<Vip, BTreeSet<SocketAddr>>::new();
    for listing in replica.listings.all() {
        if !with_row.contains(listing) && !elsewhere.contains(&listing.service) {
            lacking
                .entry(listing.to_vip())
                .or_default()
                .insert(listing.service.1);
        }
    }
    let (mut seen, mut mistakes) = (HashSet::new(), Vec::new());
    for row in own {
        let vips = listings(row).map(|it| lacking.get_key_value(&it.to_vip()));
        let Some((vips, backends)) = vips.collect::<Option<(Vec<_>, Vec<_>)>>() else {
            continue;
        };
        let Some(vip) = vips
            .first()
            .map(|it| it.address)
            .filter(|_| seen.insert((row.zone, vips)))
        else {
            continue;
        };
        let common = backends[0]
            .iter()
            .filter(|it| backends.iter().all(|set| set.contains(it)));
        mistakes.extend(common.map(|&backend| Mistake::NoRow {
            zone: row.zone.clone(),
            vip,
            backend,
        }));
    }
    mistakes
}

#[cfg(test)]
mod tests;
