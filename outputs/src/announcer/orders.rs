//! The orders in force, as time changes them.

use std::collections::BTreeMap;

use evpulse_engine::Time;
use evpulse_engine::vip::{VipId, VipOrder, VipRole};

use super::lifetime::SHORTEST_LEASE;

struct Held {
    order: VipOrder,
    /// The `until` that the node gave, and the one that holds for it.
    lease: Option<(Time, Time)>,
}

#[derive(Default)]
pub struct Orders(BTreeMap<VipId, Held>);

impl Orders {
    /// Returns whether the address, or its tenant's definition, is new or gone.
    pub fn put(&mut self, id: VipId, order: Option<VipOrder>, now: Time) -> bool {
        let old = self.0.remove(&id);
        let Some(mut order) = order else {
            return old.is_some();
        };
        let mut lease = None;
        if let VipRole::Announce {
            until: Some(until), ..
        } = &mut order.role
        {
            // Only a new lease is lengthened, or repeating an order would keep a stale one alive.
            let same = old.as_ref().and_then(|it| it.lease);
            let (given, lengthened) = (same.filter(|it| it.0 == *until))
                .unwrap_or((*until, (*until).max(now + SHORTEST_LEASE)));
            (*until, lease) = (lengthened, Some((given, lengthened)));
        }
        let is_new = old.is_none_or(|it| it.order.tenant != order.tenant);
        self.0.insert(id, Held { order, lease });
        is_new
    }

    /// Ends the orders whose time has passed, and gives the time when the next does.
    pub fn expire(&mut self, now: Time) -> Option<Time> {
        let mut next = None;
        for Held { order, lease } in self.0.values_mut() {
            match *lease {
                Some((_, end)) if end <= now => order.role = VipRole::Standby,
                Some((_, end)) => next = Some(end.min(next.unwrap_or(end))),
                None => {}
            }
        }
        next
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those of one tenant come together.
    pub fn iter(&self) -> impl Iterator<Item = (&VipId, &VipOrder)> {
        self.0.iter().map(|(id, it)| (id, &it.order))
    }
}
