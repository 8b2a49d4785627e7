//! Writes to the kernel, and questions that the view does not keep the answers to.

mod port;
mod source;
mod underlay;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use evpulse_engine::{Source, UnderlayRoute, Vni, VniDevices};

use self::underlay::Interest;
use crate::error::Result;
use crate::owner::Owner;
use crate::wire::Socket;
use crate::worker::{Job, Worker};

/// A handle, cheap to clone. Calls run one at a time and end with the kernel's acknowledgement.
/// One that has started runs to its end even if its future is dropped.
#[derive(Clone)]
pub struct Kernel {
    worker: Worker,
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

/// One call, on the worker thread.
struct Call<'a> {
    socket: &'a mut Socket,
    shared: &'a Shared,
}

impl Kernel {
    /// For use without a [`Follower`](crate::Follower), whose `open` explains `owner`.
    pub fn open(owner: &str) -> Result<Self> {
        Ok(Self {
            worker: Worker::spawn("netlink-write")?,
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
        self.worker.run(move |socket| {
            let shared = &shared;
            body(&mut Call { socket, shared })
        })
    }

    pub(crate) fn interest(&self) -> MutexGuard<'_, Interest> {
        lock(&self.shared.interest)
    }

    /// Marks a tap as our monitor port, puts it in the segment and brings it up. Repeating it
    /// disturbs nothing. The bridge keeps its MAC, MTU and neighbours.
    pub async fn join(&self, port: u32, segment: &VniDevices) -> Result<()> {
        let segment = segment.clone();
        self.call(move |call| call.join(port, &segment)).await
    }

    /// Deletes the VNI's monitor port, if there is one and it is ours. Withdraw first.
    pub async fn remove_port(&self, vni: Vni) -> Result<()> {
        self.call(move |call| call.remove_port(vni)).await
    }

    /// Writes the rows from which a routing daemon makes the source's Type-2 routes. Ours that are
    /// already there stay untouched, and an older source's go. A failure leaves nothing new behind.
    pub async fn advertise(&self, port: u32, segment: &VniDevices, source: &Source) -> Result<()> {
        let (segment, source) = (segment.clone(), *source);
        self.call(move |call| call.advertise(port, segment, source))
            .await
    }

    /// Removes the VNI's rows that are still ours, whether or not its port exists.
    pub async fn withdraw(&self, vni: Vni) -> Result<()> {
        self.call(move |call| call.withdraw(vni)).await
    }

    /// Removes every row and port of ours. Returns the VNIs that had a port.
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
}
