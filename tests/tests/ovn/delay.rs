//! A proxy for the database on which a transaction can be held up.

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use anyhow::{Context, Result};
use evpulse_lab::WAIT_TIMEOUT;

/// It serves one connection, and stops each transaction until that is let through.
pub struct Delay {
    arrived: Receiver<()>,
    go: Sender<()>,
}

impl Delay {
    pub fn new(listen: &Path, server: PathBuf) -> Result<Self> {
        let listener = UnixListener::bind(listen)?;
        let ((tell, arrived), (go, may_go)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || -> Result<()> {
            let (mut client, mut server) = (listener.accept()?.0, UnixStream::connect(server)?);
            let (mut answers, mut back) = (server.try_clone()?, client.try_clone()?);
            thread::spawn(move || io::copy(&mut answers, &mut back));
            let mut buffer = [0; 1 << 16];
            while let count @ 1.. = client.read(&mut buffer)? {
                if String::from_utf8_lossy(&buffer[..count]).contains("\"transact\"") {
                    tell.send(())?;
                    may_go.recv()?;
                }
                server.write_all(&buffer[..count])?;
            }
            Ok(())
        });
        Ok(Self { arrived, go })
    }

    /// Whether no transaction has come since the last was let through.
    pub fn is_quiet(&self) -> bool {
        self.arrived.try_recv().is_err()
    }

    /// Waits for the next transaction, and lets it through after `meanwhile`.
    pub fn hold<T>(&self, meanwhile: impl FnOnce() -> Result<T>) -> Result<T> {
        (self.arrived.recv_timeout(WAIT_TIMEOUT)).context("no transaction came")?;
        let result = meanwhile()?;
        self.go.send(())?;
        Ok(result)
    }
}
