//! Writes to the kernel, and lookups of what the view does not keep.

mod link_state;
mod port;
mod source;
mod source_routes;
mod underlay;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use evpulse_engine::dataplane::{LinkQuery, LinkState};
use evpulse_engine::{Source, UnderlayRoute, Vni, VniDevices};

pub(crate) use self::port::set_only_vlan;
use self::underlay::Interest;
use crate::error::{Result, opened};
use crate::owner::Owner;
use crate::requests::Requests;
use crate::thread::{Job, NetlinkThread};
use crate::wire::TableReader;

/// A handle, cheap to clone. Calls run one at a time and end with the kernel's acknowledgement.
/// One that has started runs to its end even if its future is dropped.
#[derive(Clone)]
pub struct Kernel {
    thread: NetlinkThread,
    shared: Arc<Shared>,
}

struct Shared {
    owner: Owner,
    interest: Mutex<Interest>,
    /// What we last advertised, and where. The devices may no longer lead there.
    advertised: Mutex<HashMap<Vni, (VniDevices, Source)>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One call, on the netlink thread.
struct Call<'a> {
    requests: Requests,
    tables: TableReader,
    shared: &'a Shared,
}

impl Kernel {
    /// For use without a [`Follower`](crate::Follower), whose `open` explains `owner`.
    pub fn open(owner: &str) -> Result<Self> {
        Ok(Self {
            thread: NetlinkThread::spawn("netlink-write")?,
            shared: Arc::new(Shared {
                owner: Owner::new(owner),
                interest: Mutex::default(),
                advertised: Mutex::default(),
            }),
        })
    }

    fn call<T: Send + 'static>(
        &self,
        body: impl FnOnce(&mut Call) -> Result<T> + Send + 'static,
    ) -> Job<T> {
        let shared = Arc::clone(&self.shared);
        self.thread.run(move || {
            body(&mut Call {
                requests: opened(Requests::open())?,
                tables: opened(TableReader::open())?,
                shared: &shared,
            })
        })
    }

    pub(crate) fn interest(&self) -> MutexGuard<'_, Interest> {
        lock(&self.shared.interest)
    }

    /// Marks a tap as our monitor port, puts it in the VNI's bridge and brings it up. Repeating it
    /// disturbs nothing. The bridge keeps its MAC, MTU and neighbours.
    pub async fn join(&self, port: u32, devices: &VniDevices) -> Result<()> {
        let devices = devices.clone();
        self.call(move |call| call.join(port, &devices)).await
    }

    /// Deletes the VNI's monitor port, if there is one and it is ours. Withdraw first.
    pub async fn remove_port(&self, vni: Vni) -> Result<()> {
        self.call(move |call| call.remove_port(vni)).await
    }

    /// Writes the rows from which a routing daemon makes the source's Type-2 routes, and then its
    /// host routes if the VNI is an L3VNI. Ours that are already there stay untouched, and an older source's go. A failure leaves nothing new behind.
    pub async fn advertise(&self, port: u32, devices: &VniDevices, source: &Source) -> Result<()> {
        let (devices, source) = (devices.clone(), *source);
        self.call(move |call| call.advertise(port, devices, source))
            .await
    }

    /// Removes the VNI's routes and rows that are still ours, whether or not its port exists.
    pub async fn withdraw(&self, vni: Vni) -> Result<()> {
        self.call(move |call| call.withdraw(vni)).await
    }

    /// Removes every source's routes, rows and port. Returns the VNIs that had a port.
    pub async fn cleanup(&self) -> Result<Vec<Vni>> {
        self.call(|call| call.cleanup()).await
    }

    /// The ways to a VTEP from `local`, this host's own. From now on, a change to them gives a
    /// [`FabricChange::Underlay`](evpulse_engine::FabricChange::Underlay).
    ///
    /// Frames that bypass the kernel do not keep its neighbours fresh. Each call has it confirm
    /// the next hops that are stale or unresolved, so call again now and then.
    pub async fn route(&self, vtep: IpAddr, local: Option<IpAddr>) -> Result<UnderlayRoute> {
        self.call(move |call| call.route(vtep, local)).await
    }

    /// How far a NIC's link has come, and how often it has lost carrier. `None` if it has gone.
    pub async fn link_state(&self, query: LinkQuery) -> Result<Option<(LinkState, u32)>> {
        self.call(move |call| call.link_state(&query)).await
    }
}
