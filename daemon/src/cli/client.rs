//! A blocking client for the daemon's API.
//!
//! It speaks HTTP/1.0, in which a body is never chunked and ends with the connection. A stream can
//! therefore be read like any other answer. That leaves ten lines of HTTP, which is less than it
//! takes to connect a client crate to a Unix socket and to read its body as lines.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::socket_path;
use crate::failure::Failure;
use crate::message::EDIT_TIMEOUT;

/// How long the daemon may be silent. It is longer than the API waits for control.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// A name as one segment of a path.
pub fn segment(name: &str) -> String {
    let encoded: String = form_urlencoded::byte_serialize(name.as_bytes()).collect();
    encoded.replace('+', "%20")
}

fn understand<T: DeserializeOwned>(json: &[u8]) -> anyhow::Result<T> {
    serde_json::from_slice(json)
        .context("cannot understand the daemon's answer; is it another version of evpulse?")
}

pub struct Client {
    socket: PathBuf,
}

impl Client {
    pub fn new(run_dir: &Path) -> Self {
        Self {
            socket: socket_path(run_dir),
        }
    }

    pub fn get<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.call("GET", path, query, &[])
    }

    /// `query` is a struct or an object, whose fields that are not null become the parameters.
    pub fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        query: &impl Serialize,
        body: &[u8],
    ) -> anyhow::Result<T> {
        let mut answer = Vec::new();
        let read = self
            .send(method, path, query, body)?
            .read_to_end(&mut answer);
        read.map_err(|error| self.explain(error))?;
        understand(&answer)
    }

    /// The lines of an answer, each as it comes.
    pub fn stream<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        query: &impl Serialize,
    ) -> anyhow::Result<impl Iterator<Item = anyhow::Result<T>>> {
        let lines = self.send(method, path, query, &[])?.split(b'\n');
        Ok(lines.map(|line| understand(&line.map_err(|error| self.explain(error))?)))
    }

    /// Makes a request. A success gives its body as it arrives, and anything else a [`Failure`].
    fn send(
        &self,
        method: &str,
        path: &str,
        query: &impl Serialize,
        body: &[u8],
    ) -> anyhow::Result<BufReader<UnixStream>> {
        let mut target =
            form_urlencoded::Serializer::for_suffix(format!("{path}?"), path.len() + 1);
        let query = serde_json::to_value(query)?;
        for (name, value) in query.as_object().into_iter().flatten() {
            match value {
                Value::Null => continue,
                Value::String(text) => target.append_pair(name, text.trim()),
                other => target.append_pair(name, &other.to_string()),
            };
        }
        let target = target.finish();
        let head = format!(
            "{method} {target} HTTP/1.0\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        let timeout = match method {
            "GET" => ANSWER_TIMEOUT,
            _ => EDIT_TIMEOUT + ANSWER_TIMEOUT,
        };
        let (code, answer) = self
            .exchange(&head, body, timeout)
            .map_err(|error| self.explain(error))?;
        if (200..300).contains(&code) {
            return Ok(answer);
        }
        match serde_json::from_reader(answer) {
            Ok(body) => Err(Failure {
                cause: crate::api::cause_of(code),
                body,
            }
            .into()),
            Err(_) => bail!("the daemon answered with HTTP status {code}"),
        }
    }

    /// The status code of the answer, and the connection at the start of its body.
    fn exchange(
        &self,
        head: &str,
        body: &[u8],
        timeout: Duration,
    ) -> io::Result<(u16, BufReader<UnixStream>)> {
        let mut stream = UnixStream::connect(&self.socket)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(ANSWER_TIMEOUT))?;
        stream.write_all(head.as_bytes())?;
        stream.write_all(body)?;
        let mut answer = BufReader::new(stream);
        let mut lines = answer.by_ref().lines();
        let mut line = || lines.next().unwrap_or(Err(ErrorKind::UnexpectedEof.into()));
        let code = line()?.split(' ').nth(1).and_then(|code| code.parse().ok());
        let code = code.ok_or_else(|| io::Error::other("the answer is not HTTP"))?;
        while !line()?.is_empty() {}
        Ok((code, answer))
    }

    fn explain(&self, error: io::Error) -> anyhow::Error {
        let socket = self.socket.display();
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
                "no daemon is running at {socket}; start one with `evpulse run`, \
                 or give its --run-dir"
            ),
            ErrorKind::PermissionDenied => anyhow!(
                "permission to use {socket} is denied; use sudo, or join the socket's group"
            ),
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                anyhow!("the daemon at {socket} did not answer in time; is it frozen?")
            }
            _ => anyhow!("cannot talk to the daemon at {socket}: {error}"),
        }
    }
}
