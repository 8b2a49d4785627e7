//! What each connection of a listener is doing, and which one is closed when room is needed.
//!
//! Only a connection's request shows whether it is a health check. So a listener never stops
//! accepting, and the requests that it admits fill only some of its connections.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

/// How often one that waits for room looks again. Only the first of each queue does.
pub(super) const ROOM_POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A further connection closes the oldest that is not being answered.
    pub connections: usize,
    /// Those that are being answered, apart from health checks. It is less than `connections`.
    pub requests: usize,
    /// For a further request to become one of those.
    pub admission: Duration,
    /// For the head of a request, from the connection's start or its last answer.
    pub idle: Duration,
    /// For a client to take any more of an answer, or to send its whole body.
    pub stall: Duration,
    /// The same for an answer, while another client needs the room.
    pub stall_when_crowded: Duration,
    /// For a client to take all of an answer, while another needs the room.
    pub answer_when_crowded: Duration,
}

pub(super) const LIMITS: Limits = Limits {
    connections: 512,
    requests: 256,
    admission: Duration::from_secs(5),
    idle: Duration::from_secs(10),
    stall: Duration::from_secs(30),
    stall_when_crowded: Duration::from_secs(1),
    answer_when_crowded: Duration::from_secs(5),
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    /// It has no request, or one that waits to be admitted.
    Idle,
    HealthCheck,
    Answering,
    /// The whole answer is in the connection's buffer.
    Flushing,
}

impl Activity {
    fn is_admitted(self) -> bool {
        matches!(self, Self::Answering | Self::Flushing)
    }
}

/// A client that has not taken all that was written for it.
#[derive(Clone, Copy)]
struct Backlog {
    since: Instant,
    last_progress: Instant,
}

struct Connection {
    activity: Activity,
    backlog: Option<Backlog>,
    /// Dropping it closes the connection.
    _open: oneshot::Sender<()>,
}

#[derive(Default)]
struct Table {
    /// From the oldest to the newest.
    connections: BTreeMap<u64, Connection>,
    next_id: u64,
}

#[derive(Clone)]
pub(super) struct Clients {
    table: Arc<Mutex<Table>>,
    /// Requests are admitted in the order in which they came.
    admissions: Arc<tokio::sync::Mutex<()>>,
    limits: Limits,
}

impl Clients {
    pub fn new(limits: Limits) -> Self {
        Self {
            table: Arc::default(),
            admissions: Arc::default(),
            limits,
        }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_full(&self) -> bool {
        self.table().connections.len() >= self.limits.connections
    }

    /// Closes the oldest idle connection, unless it is so new that its request may be on the way.
    fn close_oldest(&self) -> bool {
        let mut table = self.table();
        let spared = (self.limits.connections - self.limits.requests) as u64 / 2;
        let mut older = table
            .connections
            .range(..table.next_id.saturating_sub(spared));
        let oldest = older.find_map(|(&id, it)| (it.activity == Activity::Idle).then_some(id));
        oldest.is_some_and(|id| table.connections.remove(&id).is_some())
    }

    /// Enters a new connection. The receiver resolves when it must be closed.
    pub async fn add(&self) -> (Client, oneshot::Receiver<()>) {
        // Only health checks can be in the way, and those end without their clients' help.
        while self.is_full() && !self.close_oldest() {
            sleep(ROOM_POLL).await;
        }
        let mut table = self.table();
        let (id, (open, closed)) = (table.next_id, oneshot::channel());
        table.next_id += 1;
        let connection = Connection {
            activity: Activity::Idle,
            backlog: None,
            _open: open,
        };
        table.connections.insert(id, connection);
        let clients = self.clone();
        (Client { clients, id }, closed)
    }

    /// Closes the connection of one reader that is too slow for a crowded listener, if there is one.
    /// Those that have stalled go before those that are reading.
    pub fn close_slowest(&self) -> bool {
        let (mut table, now) = (self.table(), Instant::now());
        let overdue = table.connections.iter().filter_map(|(&id, connection)| {
            let backlog = connection.backlog?;
            let is_stalled = now - backlog.last_progress >= self.limits.stall_when_crowded;
            let age = now - backlog.since;
            let is_overdue = is_stalled || age >= self.limits.answer_when_crowded;
            (connection.activity.is_admitted() && is_overdue).then_some((is_stalled, age, id))
        });
        let slowest = overdue.max().map(|(_, _, id)| id);
        slowest.is_some_and(|id| table.connections.remove(&id).is_some())
    }
}

/// One connection's row.
#[derive(Clone)]
pub(super) struct Client {
    pub clients: Clients,
    id: u64,
}

impl Client {
    fn update(&self, change: impl FnOnce(&mut Connection)) {
        self.clients
            .table()
            .connections
            .get_mut(&self.id)
            .map(change);
    }

    fn change(&self, from: Activity, to: Activity) {
        self.update(|it| {
            if it.activity == from {
                it.activity = to;
            }
        });
    }

    /// Waits until the listener has room for a request, which slow readers must give up.
    pub async fn admit(&self) -> Option<Admission> {
        let Self { clients, id } = self;
        let has_room = || {
            let table = clients.table();
            let others = table.connections.iter().filter(|it| it.0 != id);
            others.filter(|it| it.1.activity.is_admitted()).count() < clients.limits.requests
        };
        let admitted = async {
            let _first = clients.admissions.lock().await;
            while !has_room() && !clients.close_slowest() {
                sleep(ROOM_POLL).await;
            }
            self.update(|it| it.activity = Activity::Answering);
            Admission(self.clone())
        };
        timeout(clients.limits.admission, admitted).await.ok()
    }

    /// Keeps the connection from being closed for a newer one until `check` has its answer.
    pub async fn check_health<T>(&self, check: impl Future<Output = T>) -> T {
        self.change(Activity::Idle, Activity::HealthCheck);
        let answer = check.await;
        self.change(Activity::HealthCheck, Activity::Idle);
        answer
    }

    /// The client has taken what it could, and takes no more for now.
    pub fn write_blocked(&self) {
        let last_progress = Instant::now();
        self.update(|it| {
            it.backlog = Some(Backlog {
                since: it.backlog.map_or(last_progress, |it| it.since),
                last_progress,
            });
        });
    }

    /// The kernel has all that was written.
    pub fn flushed(&self) {
        self.update(|it| it.backlog = None);
        self.change(Activity::Flushing, Activity::Idle);
    }

    pub fn remove(&self) {
        self.clients.table().connections.remove(&self.id);
    }
}

/// It is kept until the last of the answer has been made.
pub(super) struct Admission(Client);

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.update(|it| it.activity = Activity::Flushing);
    }
}
