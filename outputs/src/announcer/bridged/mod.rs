//! The addresses of bridged tenants.

use std::os::fd::BorrowedFd;

use evpulse_engine::Time;
use evpulse_engine::vip::{VipId, VipReport, VipState};

use super::pass::{Pass, TenantOrders};
use crate::output::Clock;

pub(super) struct Bridged;

impl Bridged {
    pub fn new(_: Clock) -> Self {
        Self
    }

    pub fn step(
        &mut self,
        _: &mut Pass<'_>,
        tenants: &[TenantOrders<'_>],
    ) -> Vec<(VipId, VipReport)> {
        let refuse = |tenant: &TenantOrders<'_>| VipReport {
            state: VipState::Failed(format!("tenant {} has no `l3vni`", tenant.tenant.name)),
            ..VipReport::default()
        };
        let orders = (tenants.iter()).flat_map(|tenant| {
            tenant
                .orders
                .iter()
                .map(move |it| (it.0.clone(), refuse(tenant)))
        });
        orders.collect()
    }

    pub fn next_step(&self) -> Option<Time> {
        None
    }

    pub fn sources(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    pub fn is_busy(&self) -> bool {
        false
    }
}

pub(super) fn remove() -> anyhow::Result<()> {
    Ok(())
}
