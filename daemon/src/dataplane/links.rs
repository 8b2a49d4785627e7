//! Reading links, and letting go of the NICs one at a time when no node runs.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use evpulse_ebpf::NicSurvey;
use evpulse_engine::dataplane::{
    LinkQuery, LinkReading, LinkReport, LinkWait, Teardown, TeardownStep,
};
use evpulse_engine::{FabricView, Nic, Vni};
use evpulse_netlink::{Kernel, View};

use crate::clock;

/// VTEPs whose routes are looked up to see whether a link carries traffic.
const MOST_VTEPS: usize = 16;

/// Only netlink can say that a NIC has gone: ethtool says so too while its driver resets it.
pub async fn read_link(kernel: &Kernel, query: LinkQuery) -> LinkReading {
    let nic = query.nic.index;
    let read = async {
        let Some((state, carrier_losses)) = kernel.link_state(query).await? else {
            return Ok(LinkReading::Gone);
        };
        // ethtool's requests wait for the kernel's network lock.
        let survey = tokio::task::spawn_blocking(move || NicSurvey::of(nic)).await??;
        anyhow::Ok(LinkReading::Read(LinkReport {
            state,
            carrier_losses,
            receive_queues: survey.queues,
            settings: survey.settings.digest(),
            may_restart: survey.restarts_for_xdp() != Some(false),
            has_program: survey.program.is_some(),
        }))
    };
    read.await.unwrap_or_else(|error| {
        tracing::debug!(nic, "cannot read a link: {error:#}");
        LinkReading::Failed
    })
}

/// A NIC that has gone may still have a pin to remove.
pub fn describe_nic(view: &View, index: u32) -> Nic {
    view.nic(index).unwrap_or_else(|| Nic {
        index,
        name: format!("interface {index}"),
        software: true,
        mtu: 0,
    })
}

/// Everything that [`Teardown`] needs to know of the host.
pub struct NicRelease {
    nics: Vec<Nic>,
    vteps: Vec<(IpAddr, Option<IpAddr>)>,
    pub unfinished: Option<LinkWait>,
}

impl NicRelease {
    /// The routes to the VTEPs of `vnis` will tell when a link is back.
    pub fn new(view: &View, nics: Vec<u32>, vnis: &[Vni]) -> Self {
        let mut vteps = BTreeMap::new();
        for &vni in vnis {
            let local = view.devices(vni).ok().and_then(|it| it.local);
            vteps.extend(view.known_vteps(vni).iter().map(|&vtep| (vtep, local)));
        }
        Self {
            nics: nics.into_iter().map(|it| describe_nic(view, it)).collect(),
            vteps: vteps.into_iter().take(MOST_VTEPS).collect(),
            unfinished: None,
        }
    }

    /// Calls `release` for every NIC, and gives the first failure. `release` says whether it has
    /// asked the driver for anything.
    pub async fn run(
        self,
        kernel: &Kernel,
        limit: Duration,
        mut release: impl FnMut(u32) -> evpulse_ebpf::Result<bool>,
    ) -> evpulse_ebpf::Result<()> {
        let mut teardown =
            Teardown::new(self.nics, &self.vteps, self.unfinished, limit, clock::now());
        let mut outcome = Ok(());
        loop {
            match teardown.next_step(clock::now()) {
                TeardownStep::ReadLink(query) => {
                    teardown.link_read(read_link(kernel, query).await, clock::now());
                }
                TeardownStep::Release(nic) => {
                    let released = release(nic.index);
                    teardown.released(!matches!(released, Ok(false)), clock::now());
                    outcome = outcome.and(released.map(drop));
                }
                TeardownStep::SleepUntil(time) => {
                    tokio::time::sleep(time.since(clock::now())).await
                }
                TeardownStep::Done => return outcome,
            }
        }
    }
}
