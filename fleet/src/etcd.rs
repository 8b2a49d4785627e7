//! A connection to one member of etcd. Every call has a deadline.

use std::error::Error as _;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use etcd_client::{
    Certificate, Client, Compare, CompareOp, ConnectOptions, Error, GetOptions, Identity, KeyValue,
    PutOptions, TlsOptions, Txn, TxnOp, TxnOpResponse, WatchOptions, WatchResponse, WatchStream,
};

use evpulse_config::Fleet;
use evpulse_engine::excerpt;
use evpulse_engine::fleet::{Key, Meta, Stored, Transaction, Write};

use crate::key;
use crate::record::{self, Epoch, from_json, to_json};

/// After this, another member is tried. It leaves time for that within the shortest lease.
const ETCD_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const PAGE_TIMEOUT: Duration = Duration::from_secs(10);
const PAGE: i64 = 500;
/// The client's own limit. A watch's answers come in fragments of about half that.
const MAX_ANSWER_BYTES: usize = 4 << 20;
const MAX_FILE_BYTES: u64 = 4 << 20;

pub struct Etcd {
    client: Client,
    prefix: String,
    revision: i64,
}

/// A reading of all the fleet's keys at one revision, page by page.
#[derive(Default)]
pub struct Cursor {
    pub revision: i64,
    after: Vec<u8>,
    /// How often the page's size is halved, because the records here are large.
    halvings: u32,
    done: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("it sent an answer of over {} MiB", MAX_ANSWER_BYTES >> 20)]
struct TooLarge;

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, Error>>) -> Result<T> {
    match tokio::time::timeout(limit, call).await {
        Ok(answer) => answer.map_err(describe),
        Err(_) => bail!("it did not answer in {limit:?}"),
    }
}

/// The client's errors hide their cause among their fields.
fn describe(error: Error) -> anyhow::Error {
    let (message, mut source) = match &error {
        Error::GRpcStatus(status) => (status.message().to_owned(), status.source()),
        Error::TransportError(error) => (error.to_string(), error.source()),
        other => (other.to_string(), None),
    };
    if message.contains("decoded message length too large") {
        return TooLarge.into();
    }
    let message = excerpt(&message);
    while let Some(deeper) = source.and_then(|it| it.source()) {
        source = Some(deeper);
    }
    match source.map(|it| excerpt(&it.to_string())) {
        Some(cause) if !message.contains(&cause) => anyhow!("{message}: {cause}"),
        _ => anyhow!(message),
    }
}

fn read(key: &str, path: &Path) -> Result<String> {
    let read = || {
        let file = path.metadata()?;
        if !file.is_file() || file.len() > MAX_FILE_BYTES {
            bail!("it is not a file of at most {} MiB", MAX_FILE_BYTES >> 20);
        }
        Ok(std::fs::read_to_string(path)?)
    };
    read().with_context(|| format!("cannot read the {key} {}", path.display()))
}

pub fn stored(key: &Key, pair: &KeyValue) -> Stored {
    let meta = Meta {
        revision: pair.mod_revision(),
        lease: pair.lease(),
    };
    record::stored(key, meta, pair.value())
}

impl Etcd {
    pub async fn connect(endpoint: &str, settings: &Fleet) -> Result<Self> {
        let files = &settings.credentials;
        // A member that is cut off from the others then refuses, rather than shows old data.
        let mut options = ConnectOptions::new().with_require_leader(true);
        if endpoint.starts_with("https://") {
            let authorities = files.ca_file.as_deref();
            let authorities = read(
                "ca_file",
                authorities.unwrap_or(evpulse_config::system_bundle()),
            )?;
            let mut tls = TlsOptions::new().ca_certificate(Certificate::from_pem(authorities));
            let host = endpoint.split_once('[').and_then(|it| it.1.split_once(']'));
            if let Some((ipv6, _)) = host {
                tls = tls.domain_name(ipv6);
            }
            if let (Some(cert), Some(key)) = (&files.cert_file, &files.key_file) {
                let (cert, key) = (read("cert_file", cert)?, read("key_file", key)?);
                tls = tls.identity(Identity::from_pem(cert, key));
            }
            options = options.with_tls(tls);
        }
        if let (Some(user), Some(path)) = (&files.user, &files.password_file) {
            let password = read("password_file", path)?;
            // A token expires while a steady fleet has nothing to write.
            options = options.with_auto_token_refresh(true);
            options = options.with_user(user, password.trim_end_matches(['\r', '\n']));
        }
        Ok(Self {
            client: within(
                ETCD_REQUEST_TIMEOUT,
                Client::connect([endpoint], Some(options)),
            )
            .await?,
            prefix: settings.prefix.clone(),
            revision: 0,
        })
    }

    /// That of the whole of etcd, at the last [`get`](Self::get).
    pub fn revision(&self) -> i64 {
        self.revision
    }

    fn path(&self, key: &Key) -> String {
        format!("{}{}", self.prefix, key::spell(key))
    }

    /// `None` for a key that is not the fleet's.
    pub fn key(&self, pair: &KeyValue) -> Option<Key> {
        key::parse(pair.key().strip_prefix(self.prefix.as_bytes())?)
    }

    /// When the fleet's data began. The first host to ask sets it.
    pub async fn epoch(&mut self) -> Result<u64> {
        loop {
            if let Some(pair) = self.get(&[Key::Epoch]).await?.pop().flatten() {
                let epoch = from_json::<Epoch>(pair.value());
                let unreadable = || format!("cannot read {}", self.path(&Key::Epoch));
                return Ok(epoch.with_context(unreadable)?.microseconds);
            }
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let microseconds = now.as_micros() as u64;
            let path = self.path(&Key::Epoch);
            let absent = Compare::mod_revision(&*path, CompareOp::Equal, 0);
            let put = TxnOp::put(path, to_json(&Epoch { microseconds }), None);
            let transaction = Txn::new().when([absent]).and_then([put]);
            within(ETCD_REQUEST_TIMEOUT, self.client.txn(transaction)).await?;
        }
    }

    /// One for each key. They need not be of one revision.
    pub async fn get(&mut self, keys: &[Key]) -> Result<Vec<Option<KeyValue>>> {
        match self.get_at_once(keys).await {
            Err(error) if error.is::<TooLarge>() && keys.len() > 1 => {}
            outcome => return outcome,
        }
        let mut pairs = Vec::new();
        for key in keys.chunks(1) {
            pairs.extend(self.get_at_once(key).await?);
        }
        Ok(pairs)
    }

    async fn get_at_once(&mut self, keys: &[Key]) -> Result<Vec<Option<KeyValue>>> {
        let gets: Vec<_> = keys
            .iter()
            .map(|it| TxnOp::get(self.path(it), None))
            .collect();
        let answer = within(
            ETCD_REQUEST_TIMEOUT,
            self.client.txn(Txn::new().and_then(gets)),
        )
        .await?;
        self.revision = answer.header().map_or(0, |header| header.revision());
        let answers = answer.op_responses();
        ensure!(
            answers.len() == keys.len(),
            "it did not answer for each key"
        );
        let pairs = answers.into_iter().map(|it| match it {
            TxnOpResponse::Get(mut found) => found.take_kvs().pop(),
            _ => None,
        });
        Ok(pairs.collect())
    }

    /// `None` after the last page.
    pub async fn page(&mut self, cursor: &mut Cursor) -> Result<Option<Vec<KeyValue>>> {
        if cursor.done {
            return Ok(None);
        }
        let start = match cursor.after.is_empty() {
            true => self.prefix.clone().into_bytes(),
            false => [&cursor.after[..], b"\0"].concat(),
        };
        // '0' follows the slash that the prefix ends in.
        let end = format!("{}0", &self.prefix[..self.prefix.len() - 1]);
        let options = GetOptions::new()
            .with_range(end)
            .with_revision(cursor.revision);
        let mut page = loop {
            let limit = (PAGE >> cursor.halvings).max(1);
            let get = self
                .client
                .get(&*start, Some(options.clone().with_limit(limit)));
            match within(PAGE_TIMEOUT, get).await {
                Err(error) if error.is::<TooLarge>() && limit > 1 => cursor.halvings += 3,
                outcome => break outcome?,
            }
        };
        if cursor.revision == 0 {
            cursor.revision = page.header().context("it gave no revision")?.revision();
        }
        let pairs = page.take_kvs();
        if pairs.iter().map(|it| it.value().len()).sum::<usize>() < MAX_ANSWER_BYTES / 4 {
            cursor.halvings = cursor.halvings.saturating_sub(1);
        }
        cursor.done = !page.more() || pairs.is_empty();
        cursor.after = pairs.last().map_or(Vec::new(), |it| it.key().to_vec());
        Ok(Some(pairs))
    }

    /// Every change after `revision`.
    pub async fn watch(&mut self, revision: i64) -> Result<WatchStream> {
        let options = WatchOptions::new().with_prefix().with_fragment();
        let options = Some(options.with_start_revision(revision + 1));
        within(
            ETCD_REQUEST_TIMEOUT,
            self.client.watch(&*self.prefix, options),
        )
        .await
    }

    /// Waits for as long as nothing changes. It is safe to cancel.
    pub async fn changes(watch: &mut WatchStream) -> Result<WatchResponse> {
        match watch.message().await.map_err(describe)? {
            Some(it) if it.compact_revision() > 0 => bail!("the watch fell behind a compaction"),
            Some(it) if it.canceled() => {
                bail!("it ended the watch: {}", excerpt(it.cancel_reason()))
            }
            Some(changes) => Ok(changes),
            None => bail!("it closed the watch"),
        }
    }

    fn transaction(&self, writes: Transaction) -> Txn {
        let unchanged =
            |it: &Write| Compare::mod_revision(self.path(&it.key), CompareOp::Equal, it.over);
        let conditions: Vec<_> = writes.iter().map(unchanged).collect();
        let operations = writes.into_iter().map(|it| match it.record {
            Some(record) => {
                let options = PutOptions::new().with_lease(it.lease);
                TxnOp::put(self.path(&it.key), record::encode(&record), Some(options))
            }
            None => TxnOp::delete(self.path(&it.key), None),
        });
        let operations: Vec<_> = operations.collect();
        Txn::new().when(conditions).and_then(operations)
    }

    /// Gives the revision of the writes, or `None` if one of their conditions did not hold.
    pub async fn commit(&mut self, writes: Transaction) -> Result<Option<i64>> {
        let transaction = self.transaction(writes);
        let answer = within(ETCD_REQUEST_TIMEOUT, self.client.txn(transaction)).await?;
        let revision = answer.header().map(|header| header.revision());
        Ok(revision.filter(|_| answer.succeeded()))
    }

    /// Makes one request of transactions that succeed or fail each by itself. The watch tells which.
    pub async fn commit_each(&mut self, transactions: Vec<Transaction>) -> Result<()> {
        // etcd holds only outer puts to its quota, so one stands in the branch that is never taken.
        let puts = transactions.iter().flatten().find(|it| it.record.is_some());
        let charge = puts.map(|it| TxnOp::put(self.path(&it.key), "", None));
        let each = transactions
            .into_iter()
            .map(|it| TxnOp::txn(self.transaction(it)));
        let transaction = Txn::new().and_then(Vec::from_iter(each));
        let transaction = transaction.or_else(Vec::from_iter(charge));
        within(ETCD_REQUEST_TIMEOUT, self.client.txn(transaction))
            .await
            .map(drop)
    }

    pub async fn grant(&mut self, lease_time: Duration) -> Result<i64> {
        let grant = self.client.lease_grant(lease_time.as_secs() as i64, None);
        Ok(within(ETCD_REQUEST_TIMEOUT, grant).await?.id())
    }

    /// False if the lease has ended.
    pub async fn renew(&mut self, lease: i64) -> Result<bool> {
        let renewal = async {
            match self.client.lease_keep_alive(lease).await {
                Err(Error::LeaseKeepAliveError(_)) => Ok(false),
                outcome => outcome.map(|_| true),
            }
        };
        within(ETCD_REQUEST_TIMEOUT, renewal).await
    }

    pub async fn revoke(&mut self, lease: i64) -> Result<()> {
        match within(ETCD_REQUEST_TIMEOUT, self.client.lease_revoke(lease)).await {
            Err(error) if !error.to_string().contains("lease not found") => Err(error),
            _ => Ok(()),
        }
    }
}
