//! OVSDB's JSON-RPC (RFC 7047 section 4): one call at a time, notifications, and keeping alive.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep_until, timeout};

use super::json::value;
use super::transport::Stream;
use evpulse_engine::excerpt;

/// The most that is held of one message, and of those that come during one call. The first
/// answer has every row, at about 400 bytes each.
const MAX_BYTES: usize = 192 << 20;
/// What it takes to hold a message, besides its text.
const OVERHEAD: usize = 128;
const CHUNK: usize = 64 << 10;
/// A server that is alive gets this many timeouts to answer a call.
const CALL_TIMEOUTS: u32 = 6;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Message {
    id: Box<RawValue>,
    method: Option<String>,
    params: Box<RawValue>,
    result: Box<RawValue>,
    error: Box<RawValue>,
}

pub struct Notification {
    pub method: String,
    pub params: Box<RawValue>,
}

/// Finds where each message ends: nothing but its braces tells.
#[derive(Default)]
struct Framer {
    buffer: Vec<u8>,
    scanned: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Framer {
    /// The next whole message, and its length.
    fn next(&mut self) -> Result<Option<(Message, usize)>> {
        while let Some(&byte) = self.buffer.get(self.scanned) {
            self.scanned += 1;
            ensure!(
                self.scanned <= MAX_BYTES,
                "it sent a message of over {} MiB",
                MAX_BYTES >> 20
            );
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' if self.in_string => self.escaped = true,
                b'"' if self.depth > 0 => self.in_string = !self.in_string,
                _ if self.in_string || byte.is_ascii_whitespace() => {}
                b'{' => self.depth += 1,
                _ if self.depth == 0 => bail!("it does not speak OVSDB; if it wants TLS, use ssl:"),
                b'}' if self.depth > 1 => self.depth -= 1,
                b'}' => {
                    let length = std::mem::take(&mut self.scanned);
                    let message = serde_json::from_slice(&self.buffer[..length]);
                    self.depth = 0;
                    self.buffer.drain(..length);
                    self.buffer.shrink_to(2 * CHUNK);
                    return Ok(Some((message.context("it sent bad JSON-RPC")?, length)));
                }
                _ => {}
            }
        }
        Ok(None)
    }
}

pub struct Rpc {
    reader: ReadHalf<Box<dyn Stream>>,
    writer: WriteHalf<Box<dyn Stream>>,
    framer: Framer,
    /// What is still to be sent.
    outbox: VecDeque<u8>,
    flushed: bool,
    notifications: VecDeque<Notification>,
    calls: u64,
    timeout: Duration,
    heard: Instant,
    /// When we asked the silent server for an echo.
    asked: Option<Instant>,
}

impl Rpc {
    pub fn new(stream: Box<dyn Stream>, timeout: Duration) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        Self {
            reader,
            writer,
            framer: Framer::default(),
            outbox: VecDeque::new(),
            flushed: true,
            notifications: VecDeque::new(),
            calls: 0,
            timeout,
            heard: Instant::now(),
            asked: None,
        }
    }

    /// Notifications that come before the answer are kept.
    pub async fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        value(&self.call_raw(method, params).await?)
    }

    /// As [`call`](Self::call), for an answer that may be large.
    pub async fn call_raw(&mut self, method: &str, params: Value) -> Result<Box<RawValue>> {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method});
        request["params"] = params;
        self.send(&request);
        let limit = self.timeout * CALL_TIMEOUTS;
        let answer = async {
            let mut held = 0;
            loop {
                match self.receive().await? {
                    (Some(reply), _) if value(&reply.id)? == self.calls => return Ok(reply),
                    (_, length) => held += length + OVERHEAD,
                }
                ensure!(
                    held < MAX_BYTES,
                    "it sends updates, and no answer to {method}"
                );
            }
        };
        let reply = (timeout(limit, answer).await)
            .with_context(|| format!("no answer to {method} came in {limit:?}"))??;
        let error = value(&reply.error)?;
        ensure!(error.is_null(), "it refused {method}: {}", describe(&error));
        Ok(reply.result)
    }

    pub fn take_notification(&mut self) -> Option<Notification> {
        self.notifications.pop_front()
    }

    /// Waits until there is a notification to take. Nothing is lost if it is cancelled.
    pub async fn notified(&mut self) -> Result<()> {
        while self.notifications.is_empty() {
            self.receive().await?;
        }
        Ok(())
    }

    fn send(&mut self, message: &Value) {
        self.outbox.extend(message.to_string().as_bytes());
        self.flushed = false;
    }

    /// Deals with the next message, and returns it if it is a reply. Its length comes too.
    async fn receive(&mut self) -> Result<(Option<Message>, usize)> {
        let (message, length) = loop {
            match self.framer.next()? {
                Some(message) => break message,
                None => self.exchange().await?,
            }
        };
        match message.method {
            None => return Ok((Some(message), length)),
            Some(method) if method == "echo" => {
                let (id, params) = (value(&message.id)?, value(&message.params)?);
                self.send(&json!({"id": id, "result": params, "error": null}));
            }
            Some(method) => {
                let params = message.params;
                (self.notifications).push_back(Notification { method, params });
            }
        }
        Ok((None, length))
    }

    /// Reads once, or finishes sending. It must do both at a time: a server that has something
    /// for us reads nothing. Silence is counted from our echo request, so that a pause of our own is
    /// not held against the server.
    async fn exchange(&mut self) -> Result<()> {
        let limit = self.timeout;
        ensure!(
            self.outbox.len() < MAX_BYTES,
            "it asks, and takes no answers"
        );
        self.framer.buffer.reserve(CHUNK);
        // Each message that is taken moves the rest of the buffer, so that is kept short.
        let mut reader = (&mut self.reader).take(CHUNK as u64);
        let flush = async {
            self.writer.write_all_buf(&mut self.outbox).await?;
            self.writer.flush().await
        };
        tokio::select! {
            biased;
            sent = flush, if !self.flushed => {
                sent.context("cannot send")?;
                self.outbox.shrink_to(CHUNK);
                self.flushed = true;
            }
            count = reader.read_buf(&mut self.framer.buffer) => {
                ensure!(count.context("cannot receive")? > 0, "it closed the connection");
                (self.heard, self.asked) = (Instant::now(), None);
            }
            () = sleep_until(self.asked.unwrap_or(self.heard) + limit / 2) => {
                ensure!(self.asked.is_none(), "it has been silent for {limit:?}");
                self.asked = Some(Instant::now());
                self.send(&json!({"id": "echo", "method": "echo", "params": []}));
            }
        }
        Ok(())
    }
}

/// An OVSDB error as one short line.
pub fn describe(error: &Value) -> String {
    let text = match (error["error"].as_str(), error["details"].as_str()) {
        (Some(kind), Some(details)) => format!("{kind}: {details}"),
        (Some(kind), None) => kind.to_owned(),
        (None, _) => error.to_string(),
    };
    excerpt(&text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_found_however_they_are_cut() {
        let text = br#" {"id":1,"result":{"a":"}\"{\\"}}
            {"id":2,"result":[{}]}"#;
        for size in 1..text.len() {
            let (mut framer, mut results) = (Framer::default(), Vec::new());
            for piece in text.chunks(size) {
                framer.buffer.extend(piece);
                while let Some((message, _)) = framer.next().unwrap() {
                    results.push(value(&message.result).unwrap());
                }
            }
            assert_eq!(results, [json!({"a": "}\"{\\"}), json!([{}])]);
        }
    }

    #[tokio::test]
    async fn a_large_call_gets_past_a_server_that_must_first_be_rid_of_a_large_update() {
        let (ours, mut theirs) = tokio::io::duplex(CHUNK);
        let bulk = "x".repeat(4 * CHUNK);
        let update = json!({"method": "update2", "params": [bulk]}).to_string();
        let server = async {
            theirs.write_all(update.as_bytes()).await?;
            theirs.read_exact(&mut vec![0; bulk.len()]).await?;
            theirs.write_all(br#"{"id":1,"result":7}"#).await?;
            Ok(())
        };
        let mut rpc = Rpc::new(Box::new(ours), Duration::from_secs(30));
        let (result, ()) = tokio::try_join!(rpc.call("transact", json!([bulk])), server).unwrap();
        assert_eq!(result, 7);
        let params = rpc.take_notification().unwrap().params;
        assert_eq!(params.get(), json!([bulk]).to_string());
    }

    #[tokio::test]
    async fn a_server_that_is_not_ovsdb_or_is_silent_ends_the_call() {
        for (answer, cause) in [
            (&b"HTTP/1.1 400"[..], "does not speak OVSDB"),
            (b"}", "does not speak OVSDB"),
            (b"{]}", "bad JSON-RPC"),
            (
                br#"{"id":1,"error":{"error":"no","details":"why"}}"#,
                "no: why",
            ),
            (b"{", "silent"),
        ] {
            let (ours, mut theirs) = tokio::io::duplex(CHUNK);
            theirs.write_all(answer).await.unwrap();
            let mut rpc = Rpc::new(Box::new(ours), Duration::from_millis(600));
            let error = rpc.call("list_dbs", json!([])).await.unwrap_err();
            assert!(format!("{error:#}").contains(cause), "{error:#}");
        }
    }

    #[test]
    fn a_message_just_past_the_limit_is_refused() {
        let mut framer = Framer {
            buffer: vec![0; MAX_BYTES],
            scanned: MAX_BYTES - 1,
            depth: 1,
            ..Framer::default()
        };
        assert!(framer.next().unwrap().is_none());
        framer.buffer.push(b'}');
        let error = framer.next().unwrap_err();
        assert_eq!(error.to_string(), "it sent a message of over 192 MiB");
    }
}
