//! A blocking client for the daemon's API.
//!
//! It speaks HTTP/1.0, in which a body is never chunked and ends with the connection. A stream can
//! therefore be read like any other answer.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::de::DeserializeOwned;

use crate::api::{ErrorBody, socket_path};

/// How long the daemon may be silent. It is longer than the API waits for control.
const PATIENCE: Duration = Duration::from_secs(15);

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
        query: &[(&str, &str)],
    ) -> anyhow::Result<T> {
        let mut body = Vec::new();
        let read = self.send("GET", path, query, &[])?.read_to_end(&mut body);
        read.map_err(|error| self.explain(error))?;
        serde_json::from_slice(&body)
            .context("cannot understand the daemon's answer; is it another version of evpulse?")
    }

    /// Makes a request. A success gives its body as it arrives, and anything else its message.
    pub fn send(
        &self,
        method: &str,
        path: &str,
        query: &[(&str, &str)],
        body: &[u8],
    ) -> anyhow::Result<impl BufRead + use<>> {
        let mut target =
            form_urlencoded::Serializer::for_suffix(format!("{path}?"), path.len() + 1);
        let target = target.extend_pairs(query).finish();
        let head = format!(
            "{method} {target} HTTP/1.0\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        let (code, answer) = self
            .exchange(&head, body)
            .map_err(|error| self.explain(error))?;
        if (200..300).contains(&code) {
            return Ok(answer);
        }
        match serde_json::from_reader(answer) {
            Ok(ErrorBody { error }) => bail!(error),
            Err(_) => bail!("the daemon answered with HTTP status {code}"),
        }
    }

    /// The status code of the answer, and the connection at the start of its body.
    fn exchange(&self, head: &str, body: &[u8]) -> io::Result<(u16, BufReader<UnixStream>)> {
        let mut stream = UnixStream::connect(&self.socket)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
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
                anyhow!("the daemon at {socket} did not answer in {PATIENCE:?}; is it frozen?")
            }
            _ => anyhow!("cannot talk to the daemon at {socket}: {error}"),
        }
    }
}
