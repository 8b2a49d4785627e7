//! Carries the node's orders to the announcer, and brings back what is announced and in force.

use std::mem;
use std::sync::Arc;

use evpulse_config::HostSettings;
use evpulse_engine::node::Input;
use evpulse_engine::vip::{FrontendsInForce, VipId, VipOrder};
use evpulse_outputs::Outputs;
use evpulse_outputs::announcer::{Announcer, Balancers};

use crate::clock;

pub struct VipLink {
    announcer: Announcer,
    orders: Vec<(VipId, Option<VipOrder>)>,
    /// What the node was last told.
    in_force: Option<Arc<FrontendsInForce>>,
}

impl VipLink {
    pub fn new(owner: &str) -> Self {
        Self {
            announcer: Announcer::new(clock::now, owner),
            orders: Vec::new(),
            in_force: None,
        }
    }

    pub fn configure(&self, host: &HostSettings) {
        self.announcer.set_balancers(Balancers {
            nftables: host.outputs.nftables.is_some(),
            haproxy: host.outputs.haproxy.is_some(),
        });
    }

    pub fn order(&mut self, id: VipId, order: Option<VipOrder>) {
        self.orders.push((id, order));
    }

    /// It never waits. What an earlier run announced is removed unless the first call names it.
    pub fn flush(&mut self) {
        self.announcer.send(mem::take(&mut self.orders));
    }

    /// Waits for the announcer's reports. It is safe to cancel.
    pub async fn reports(&self) -> Input<'static> {
        Input::Vips(self.announcer.reports().await)
    }

    /// The frontends in force, if they have changed.
    pub fn take_in_force(&mut self, outputs: &Outputs) -> Option<Input<'static>> {
        let new = outputs.in_force()?;
        let old = self.in_force.replace(new.clone());
        let is_same = old.is_some_and(|old| Arc::ptr_eq(&old, &new) || old == new);
        (!is_same).then(|| Input::InForce(FrontendsInForce::clone(&new)))
    }

    pub async fn stop(self, retain: bool) {
        self.announcer.stop(retain).await;
    }
}
