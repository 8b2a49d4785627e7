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

    /// Whether `order` would start to announce the address.
    pub fn would_start(&self, id: &VipId, order: &VipOrder) -> bool {
        let announces = |it: &VipOrder| matches!(it.role, VipRole::Announce { .. });
        announces(order) && !self.0.get(id).is_some_and(|it| announces(&it.order))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those of one tenant come together.
    pub fn iter(&self) -> impl Iterator<Item = (&VipId, &VipOrder)> {
        self.0.iter().map(|(id, it)| (id, &it.order))
    }
}

#[cfg(test)]
mod tests {
    use evpulse_config::{Document, Draft};

    use super::*;
    use crate::testing::at;

    fn put(orders: &mut Orders, until: u64, now: u64) {
        let text = "[[tenant]]\nname = 'blue'\nvni = 100\nsource_mac = '02:65:76:00:00:01'\n\
                    source_ips = ['198.18.0.250']";
        let document = Document::new("test", text.into()).unwrap();
        let order = VipOrder {
            tenant: Draft::config_of(&document).unwrap().tenants[0].clone(),
            ports: [].into(),
            peers: None,
            role: VipRole::Announce {
                until: Some(at(until)),
                elected_until: None,
            },
        };
        let id = VipId {
            tenant: "blue".into(),
            address: [203, 0, 113, 1].into(),
        };
        orders.put(id, Some(order), at(now));
    }

    fn is_standby(orders: &Orders) -> bool {
        orders.iter().all(|it| it.1.role == VipRole::Standby)
    }

    #[test]
    fn an_order_that_is_not_renewed_ends_at_its_time() {
        let mut orders = Orders::default();
        put(&mut orders, 5, 0);
        assert_eq!(
            (orders.expire(at(4)), is_standby(&orders)),
            (Some(at(5)), false)
        );
        assert_eq!((orders.expire(at(5)), is_standby(&orders)), (None, true));
    }

    #[test]
    fn a_short_lease_is_lengthened_once() {
        let mut orders = Orders::default();
        put(&mut orders, 10, 10);
        assert_eq!(orders.expire(at(11)), Some(at(12)));
        for now in [11, 13] {
            put(&mut orders, 10, now);
            orders.expire(at(now.max(12)));
            assert!(is_standby(&orders));
        }
        put(&mut orders, 13, 13);
        assert_eq!(orders.expire(at(14)), Some(at(15)));
    }
}
