//! Whether the backend of a new row was in service before the row came.

use std::collections::HashSet;

use super::balancers::{Listing, Listings, Vip};
use super::row::{Row, Service};

#[derive(Default)]
pub struct Arrivals {
    /// The VIPs that had rows at the last [`take_stock`](Self::take_stock).
    checked: HashSet<Vip>,
    /// The backends of such a VIP that have no row, and were not in service when they joined it or
    /// lost their row. OVN sends them nothing.
    unmapped: HashSet<Listing>,
    /// Those that have joined any VIP in the update that is being applied.
    joined: HashSet<Listing>,
    /// What was online before the database came back empty, until northd has filled it again.
    pub former: HashSet<Service>,
}

impl Arrivals {
    /// A backend is behind a VIP that it was not behind before.
    pub fn join(&mut self, listing: Listing) {
        if self.checked.contains(&listing.to_vip()) {
            self.unmapped.insert(listing.clone());
        }
        self.joined.insert(listing);
    }

    /// A backend that was out of service stays so if its row is made anew, as for a new mapping.
    pub fn on_deleted(&mut self, row: &Row, listings: &Listings) {
        if let Ok(service) = row.service()
            && !row.is_in_service()
        {
            self.unmapped.extend(listings.of_row(row, service).cloned());
        }
    }

    /// Whether only the check is new. A row that comes with a further VIP is there for that VIP,
    /// which has not used its backend yet.
    pub fn was_in_service(&self, row: &Row, listings: &Listings) -> bool {
        let Ok(service) = row.service() else {
            return false;
        };
        let is_new = |it| self.joined.contains(it) || self.unmapped.contains(it);
        let mut own = listings.of_row(row, service).peekable();
        (own.peek().is_some() && !own.any(is_new)) || self.former.contains(&service)
    }

    pub fn end_update(&mut self, has_inserted_rows: bool) {
        self.joined = HashSet::new();
        if has_inserted_rows {
            self.former = HashSet::new();
        }
    }

    /// Finds the VIPs that have rows. It costs as much as grouping the rows does.
    pub fn take_stock<'a>(&mut self, rows: impl Iterator<Item = &'a Row>, listings: &Listings) {
        self.checked.clear();
        let own = rows.filter_map(|row| Some(listings.of_row(row, row.service().ok()?)));
        for listing in own.flatten() {
            self.checked.insert(listing.to_vip());
            self.unmapped.remove(listing);
        }
        (self.unmapped).retain(|it| listings.has(it) && self.checked.contains(&it.to_vip()));
    }
}
