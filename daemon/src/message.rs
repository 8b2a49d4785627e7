//! What the daemon's threads ask of each other.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use evpulse_config::{HostSettings, Kind, Secrets};
use evpulse_engine::drains::{DrainHolder, DrainScope, DrainsByPool};
use evpulse_engine::node::ProbeRequest;
use evpulse_engine::{ConfigChange, Origin, PoolName, PoolOffer};
use evpulse_outputs::{ConnectionCounter, Receipt};
use tokio::sync::{broadcast, mpsc, oneshot};

use crate::failure::{Cause, Failure};
use crate::metrics::{Detail, Readings};
use crate::schema::{
    BackendConnections, Event, Explanations, FleetReport, Health, HostOutcome, Object, Outcome,
    ProbeLine, Reach, Selector, Status, StatusQuery,
};

/// How long control may take over a request.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the editor may take over a job and those before it.
pub const EDIT_TIMEOUT: Duration = Duration::from_secs(120);
/// How long the answer to a write waits for the local outputs, before it calls them pending.
pub const OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);

pub type Reply<T> = oneshot::Sender<Result<T, Failure>>;

/// For control, which answers at once and in order.
#[derive(Debug)]
pub enum Request {
    Status(StatusQuery, Reply<Status>),
    Subscribe(Reply<Subscription>),
    Explain(Selector, Reply<Explanations>),
    /// The probes end when the receiver is dropped.
    Probe(ProbeRequest, Reply<mpsc::Receiver<ProbeLine>>),
    Metrics(Detail, Reply<Readings>),
    Health(Reply<Health>),
    Fleet(Reply<FleetReport>),
    /// It is answered when etcd has answered.
    ChangeFleet(evpulse_fleet::Request, Reply<Outcome>),
    /// For every change so far.
    Receipt(Reply<Receipt>),
    Drains(DrainRequest),
    Configure(Configuration),
    /// Why the config file is not the running one, or `None` if it is.
    ReloadRefusal(Option<String>),
}

#[derive(Debug)]
pub enum DrainRequest {
    Counter(Reply<Option<ConnectionCounter>>),
    /// The backends that a drain of the whole fleet, or with `false` its undrain, means.
    FindInFleet(Selector, bool, Reply<DrainsByPool>),
    Effect(Arc<DrainedBackends>, Reply<DrainEffect>),
    Connections(Selector, Reply<PendingCount>),
}

impl From<DrainRequest> for Request {
    fn from(request: DrainRequest) -> Self {
        Self::Drains(request)
    }
}

/// A drain or an undrain that has been stored.
#[derive(Debug)]
pub struct DrainedBackends {
    pub backends: Vec<(PoolName, SocketAddr)>,
    pub scope: DrainScope,
    pub is_drain: bool,
}

#[derive(Debug)]
pub struct DrainEffect {
    /// Nothing of it is still on its way through etcd.
    pub is_complete: bool,
    pub receipt: Receipt,
    /// After an undrain, who still holds a drain of each backend.
    pub holders: Vec<Vec<DrainHolder>>,
    /// The warnings of pools that have lost their last served backend, and the other ones.
    pub vacancies: Vec<String>,
    pub warnings: Vec<String>,
    pub reach: Option<Reach>,
}

/// Backends whose connections are yet to be counted, once the receipt has come.
#[derive(Debug)]
pub struct PendingCount {
    pub backends: Vec<BackendConnections>,
    pub counter: Option<ConnectionCounter>,
    pub receipt: Receipt,
    pub fleet_problem: Option<String>,
}

/// What the editor has changed.
#[derive(Debug)]
pub struct Configuration {
    pub generation: u64,
    /// It is the same allocation until the settings change.
    pub host: Arc<HostSettings>,
    pub changes: Vec<ConfigChange>,
    /// Why some imported pools are not running.
    pub import_warnings: Vec<String>,
}

/// For the editor, which takes one at a time and may wait for the disk.
#[derive(Debug)]
pub enum Job {
    Edit(Edit, Reply<Outcome>),
    List(Kind, Reply<Vec<Object>>),
    Get(Kind, String, Secrets, Reply<Object>),
    /// Drains this host, or with `false` undrains it.
    DrainHost(bool, Reply<HostOutcome>),
    StoreFleetDrains(Arc<DrainsByPool>),
    /// An [`Importer`] has queued offers.
    Import,
    /// The editor compacts its files, and ends.
    Stop(oneshot::Sender<()>),
}

#[derive(Debug)]
pub enum Edit {
    Reload,
    Put(Named, Vec<u8>),
    Delete(Named),
    /// Several objects, and what messages call their text.
    Apply(String, Vec<u8>),
    /// Drains, or with `false` undrains.
    Drain(Selector, bool),
}

/// An object to be written.
#[derive(Debug)]
pub struct Named {
    pub kind: Kind,
    pub name: String,
    /// The generation that it must have now; 0 if it must not exist.
    pub expected: Option<u64>,
}

/// A snapshot, and every change after it.
#[derive(Debug)]
pub struct Subscription {
    pub snapshot: Event,
    pub changes: broadcast::Receiver<Arc<[Event]>>,
}

/// The ways to control and to the editor.
#[derive(Clone, Debug)]
pub struct Daemon {
    pub control: mpsc::Sender<Request>,
    pub editor: mpsc::Sender<Job>,
}

impl Daemon {
    pub async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Failure> {
        exchange(&self.control, request, REQUEST_TIMEOUT).await
    }

    pub async fn submit<T>(&self, job: impl FnOnce(Reply<T>) -> Job) -> Result<T, Failure> {
        exchange(&self.editor, job, EDIT_TIMEOUT).await
    }

    /// Has the editor make a change, and waits a short while for it to be in force.
    pub async fn edit(&self, edit: Edit) -> Result<Outcome, Failure> {
        let mut outcome = self.submit(|reply| Job::Edit(edit, reply)).await?;
        let receipt = self.ask_after_edit(Request::Receipt).await?;
        let pending = receipt.pending(OUTPUT_TIMEOUT).await;
        outcome.pending = pending.into_iter().map(str::to_owned).collect();
        Ok(outcome)
    }

    /// The editor has sent control its change already, so this comes after that, however large.
    pub async fn ask_after_edit<T>(
        &self,
        request: impl FnOnce(Reply<T>) -> Request,
    ) -> Result<T, Failure> {
        exchange(&self.control, request, EDIT_TIMEOUT).await
    }

    /// Waits a short while for connections to be counted, so that the next report has fresh figures.
    pub async fn refresh_connections(&self) -> Result<(), Failure> {
        if let Some(counter) = self.ask(|it| DrainRequest::Counter(it).into()).await? {
            counter.refresh().await;
        }
        Ok(())
    }
}

async fn exchange<M, T>(
    to: &mpsc::Sender<M>,
    message: impl FnOnce(Reply<T>) -> M,
    timeout: Duration,
) -> Result<T, Failure> {
    let (reply, replied) = oneshot::channel();
    let exchange = async {
        to.send(message(reply)).await.ok()?;
        replied.await.ok()
    };
    match tokio::time::timeout(timeout, exchange).await {
        Ok(answer) => answer.unwrap_or_else(|| Err(Failure::stopping())),
        Err(_) => Err(Failure::new(
            Cause::Unavailable,
            format!("the daemon did not answer in {timeout:?}; see its log"),
        )),
    }
}

pub type Offers = Vec<(Origin, PoolOffer)>;

/// Takes the pools that OVN and the fleet offer to the editor. It never waits.
#[derive(Clone, Debug)]
pub struct Importer {
    pub offers: std::sync::mpsc::Sender<Offers>,
    pub editor: mpsc::Sender<Job>,
}

impl Importer {
    pub fn offer(&self, origin: Origin, offers: Vec<PoolOffer>) {
        if !offers.is_empty() {
            let _ = (self.offers).send(offers.into_iter().map(|it| (origin, it)).collect());
            // An editor whose queue is full looks for offers after its next job.
            let _ = self.editor.try_send(Job::Import);
        }
    }
}
