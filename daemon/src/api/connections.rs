//! A listener's connections. They share the daemon's descriptors with its ports and files, so their
//! number is limited, and none is kept for a client that does nothing.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::JoinSet;
use tokio::time::{Sleep, sleep};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Further clients wait in the kernel's backlog.
    pub connections: usize,
    /// For the head of a request, from the connection's start or its last answer.
    pub idle: Duration,
    /// For a client to take any more of an answer, or to send its whole body.
    pub stall: Duration,
}

pub(super) const LIMITS: Limits = Limits {
    connections: 64,
    idle: Duration::from_secs(10),
    stall: Duration::from_secs(30),
};

/// Serves until it is dropped, which closes every connection.
pub async fn serve(mut listener: impl Listener, router: Router, limits: Limits) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new());
    http.header_read_timeout(limits.idle);
    let mut open = JoinSet::new();
    loop {
        // Those that have ended count too, and are then joined at once.
        if open.len() >= limits.connections {
            open.join_next().await;
        }
        let stream = WriteTimeout {
            stream: listener.accept().await.0,
            timeout: limits.stall,
            stalled: None,
        };
        let service = TowerToHyperService::new(router.clone());
        open.spawn(http.serve_connection(TokioIo::new(stream), service));
    }
}

/// A stream whose writes fail once they have made no progress for a while.
struct WriteTimeout<S> {
    stream: S,
    timeout: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl<S: AsyncRead + Unpin> AsyncRead for WriteTimeout<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WriteTimeout<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        if written.is_ready() {
            self.stalled = None;
            return written;
        }
        let timeout = self.timeout;
        let timer = self.stalled.get_or_insert_with(|| Box::pin(sleep(timeout)));
        ready!(timer.as_mut().poll(context));
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }

    /// Otherwise hyper would copy each answer into a buffer that never shrinks.
    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
