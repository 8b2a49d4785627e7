//! Two buffers that h2 takes for a socket.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

#[derive(Clone, Default)]
pub struct Pipe(Arc<Mutex<Buffers>>);

#[derive(Default)]
struct Buffers {
    unread: Vec<u8>,
    written: Vec<u8>,
}

impl Pipe {
    pub fn feed(&self, bytes: &[u8]) {
        self.buffers().unread.extend_from_slice(bytes);
    }

    pub fn unread_bytes(&self) -> usize {
        self.buffers().unread.len()
    }

    pub fn move_written(&self, output: &mut Vec<u8>) {
        output.append(&mut self.buffers().written);
    }

    fn buffers(&self) -> MutexGuard<'_, Buffers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let unread = &mut self.buffers().unread;
        if unread.is_empty() {
            return Poll::Pending;
        }
        let length = unread.len().min(into.remaining());
        into.put_slice(unread.drain(..length).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.buffers().written.extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
