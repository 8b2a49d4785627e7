//! A client of the API that holds every answer to the OpenAPI document.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Daemon, WAIT_TIMEOUT};
use serde_json::Value;

use crate::openapi;

/// An answer whose body is yet to be read.
pub struct Answer<S = UnixStream> {
    pub code: u16,
    pub media_type: String,
    request: String,
    body: BufReader<S>,
}

/// `request` is a method and a target, and may go on with header lines.
pub fn send<S: Read + Write>(mut stream: S, request: &str, body: &str) -> Result<Answer<S>> {
    let (request, headers) = request.split_once('\n').unwrap_or((request, ""));
    let length = body.len();
    let head = format!("{request} HTTP/1.0\r\n{headers}Content-Length: {length}\r\n\r\n");
    // A refusal may close the connection before the body is out.
    let _ = stream.write_all((head + body).as_bytes());
    let mut body = BufReader::new(stream);
    let lines = body.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let media_type = head.iter().find_map(|it| it.strip_prefix("content-type: "));
    Ok(Answer {
        code: head.first().context("no answer")?[9..12].parse()?,
        media_type: media_type.unwrap_or_default().to_owned(),
        request: request.to_owned(),
        body,
    })
}

pub fn open(daemon: &Daemon, request: &str, body: &str) -> Result<Answer> {
    let stream = UnixStream::connect(daemon.run_dir().join("api.sock"))?;
    stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
    send(stream, request, body)
}

/// Sends a request with no body, and does not wait for its answer.
pub fn begin(daemon: &Daemon, request: &str) -> Result<UnixStream> {
    let mut stream = UnixStream::connect(daemon.run_dir().join("api.sock"))?;
    stream.write_all(format!("{request} HTTP/1.0\r\n\r\n").as_bytes())?;
    Ok(stream)
}

/// The body of an answer that must have `code`.
pub fn call(daemon: &Daemon, request: &str, body: &str, code: u16) -> Result<Value> {
    open(daemon, request, body)?.expect(code)
}

pub fn get(daemon: &Daemon, target: &str) -> Result<Value> {
    call(daemon, &format!("GET {target}"), "", 200)
}

/// Makes a request that must be refused with `code` and `cause`.
pub fn refused(daemon: &Daemon, request: &str, body: &str, code: u16, cause: &str) -> Result<()> {
    let said = call(daemon, request, body, code)?.to_string();
    ensure!(said.contains(cause), "{request}: no {cause:?} in {said}");
    Ok(())
}

impl<S: Read> Answer<S> {
    /// The next line; a whole JSON body is one.
    pub fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        match self.body.read_line(&mut line) {
            // A refusal that leaves the request unread is followed by this.
            Err(error) if error.kind() == ErrorKind::ConnectionReset && !line.is_empty() => {}
            read => ensure!(read? > 0, "the answer has ended"),
        }
        Ok(line)
    }

    pub fn json(&mut self) -> Result<Value> {
        let value = serde_json::from_str(&self.line()?)?;
        openapi::check(&self.request, self.code, &self.media_type, &value)
            .with_context(|| format!("{} gave {} {value}", self.request, self.code))?;
        Ok(value)
    }

    pub fn expect(mut self, code: u16) -> Result<Value> {
        let value = self.json()?;
        ensure!(self.code == code, "{} {}: {value}", self.request, self.code);
        Ok(value)
    }

    pub fn text(mut self) -> Result<String> {
        let mut text = String::new();
        self.body.read_to_string(&mut text)?;
        Ok(text)
    }
}
