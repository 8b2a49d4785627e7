//! The warnings of a zone's rows that cannot be checked as they ask.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use evpulse_engine::excerpt;

use super::checks::BadOption;
use super::row::Uuid;

/// Of the bad options in a zone, this many get a warning each.
const SHOWN_OPTIONS: usize = 5;

/// Where the operator finds an option.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Vip(SocketAddr),
    Row(Uuid),
}

#[derive(Default)]
pub struct RowFaults {
    unfit: Vec<(Uuid, String)>,
    ignored: BTreeSet<(Place, BadOption)>,
}

impl RowFaults {
    /// The row can be in no pool.
    pub fn unfit(&mut self, uuid: &Uuid, cause: String) {
        self.unfit.push((uuid.clone(), cause));
    }

    /// The row, which is behind `vip`, is checked without these options.
    pub fn ignored(&mut self, options: Vec<BadOption>, vip: Option<SocketAddr>, uuid: &Uuid) {
        let place = || vip.map_or_else(|| Place::Row(uuid.clone()), Place::Vip);
        (self.ignored).extend(options.into_iter().map(|option| (place(), option)));
    }

    pub fn warnings(&self, zone: &str) -> Vec<String> {
        let unfit = self.unfit.iter().min().map(|(uuid, cause)| {
            let (count, uuid, cause) = (self.unfit.len(), excerpt(uuid), excerpt(cause));
            format!("{count} of its rows cannot be checked, such as {uuid}: {cause}")
        });
        let ignored = self
            .ignored
            .iter()
            .take(SHOWN_OPTIONS)
            .map(|(place, option)| {
                let place = match place {
                    Place::Vip(vip) => format!("VIP {vip}"),
                    Place::Row(uuid) => format!("row {}", excerpt(uuid)),
                };
                let (key, cause) = (excerpt(&option.key), excerpt(&option.cause));
                format!("options:{key} of {place} is ignored: {cause}")
            });
        let more = self.ignored.len().saturating_sub(SHOWN_OPTIONS);
        let more = (more > 0).then(|| format!("{more} more options are ignored"));
        let warnings = unfit.into_iter().chain(ignored).chain(more);
        warnings.map(|it| format!("zone {zone:?}: {it}")).collect()
    }
}
