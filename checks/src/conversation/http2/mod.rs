//! HTTP/2, for HTTP checks and for gRPC. The h2 crate is polled by hand after each input.

mod frames;
mod grpc;
mod pipe;
mod script;

use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use evpulse_engine::{DataFailure, MAX_HEADER_BYTES, Malformed, Step};
use h2::client::{Builder, Connection, ResponseFuture, SendRequest};
use h2::{Reason, RecvStream};

use super::Next;
use super::answer::Answer;
use super::progress::Progress;
use frames::Frames;
use pipe::Pipe;
use script::Judge;
pub use script::Script;

/// h2 queues every frame that it is given before any can be taken, so it gets this much at a time.
const FEED_BYTES: usize = 2 << 10;
/// Enough for [`FEED_BYTES`] of the smallest DATA frames.
const DATA_FRAME_BUDGET: usize = 128 << 10;
const MALFORMED: DataFailure = DataFailure::Malformed(Malformed::Http2);

pub struct Client {
    script: Arc<Script>,
    backend: SocketAddr,
    pipe: Pipe,
    frames: Frames,
    stream: Stream,
    /// Dropping it makes the connection send GOAWAY.
    requests: Option<SendRequest<Bytes>>,
    /// `None` before the first request, and once it has ended.
    connection: Option<Connection<Pipe>>,
    answer: Answer,
    call: grpc::Call,
}

enum Stream {
    Idle,
    Head(ResponseFuture),
    Body(RecvStream),
}

fn context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

impl Client {
    pub fn new(script: Arc<Script>, backend: SocketAddr) -> Self {
        Self {
            script,
            backend,
            pipe: Pipe::default(),
            frames: Frames::default(),
            stream: Stream::Idle,
            requests: None,
            connection: None,
            answer: Answer::default(),
            call: grpc::Call::default(),
        }
    }

    pub fn ask(&mut self, progress: &mut Progress, output: &mut Vec<u8>) {
        self.answer = Answer::default();
        if self.requests.is_none() {
            self.connect();
        }
        match self.send_request() {
            Some(response) => self.stream = Stream::Head(response),
            None => progress.fail(DataFailure::Closed(Step::Answer)),
        }
        self.advance(progress, output);
    }

    pub fn receive(&mut self, bytes: &[u8], progress: &mut Progress, output: &mut Vec<u8>) {
        for piece in bytes.chunks(FEED_BYTES) {
            if !progress.is_open() {
                return;
            }
            if !self.frames.follow(piece) {
                return progress.fail(DataFailure::Malformed(Malformed::NotHttp2));
            }
            self.pipe.feed(piece);
            self.advance(progress, output);
        }
    }

    pub fn say_goodbye(&mut self, output: &mut Vec<u8>) {
        self.stream = Stream::Idle;
        self.requests = None;
        // The first poll cancels an open stream, and the second finds none and sends GOAWAY.
        self.poll_connection();
        self.poll_connection();
        self.pipe.move_written(output);
    }

    pub fn held_bytes(&self) -> usize {
        self.frames.held_bytes() + self.answer.held_bytes() + self.call.held_bytes()
    }

    fn connect(&mut self) {
        let handshake = Builder::new()
            .enable_push(false)
            .max_header_list_size(MAX_HEADER_BYTES as u32)
            .data_frame_budget(DATA_FRAME_BUDGET)
            .handshake(self.pipe.clone());
        // It only writes, and the pipe always has room.
        if let Poll::Ready(Ok((requests, connection))) = pin!(handshake).poll(&mut context()) {
            self.requests = Some(requests);
            self.connection = Some(connection);
        }
    }

    fn send_request(&mut self) -> Option<ResponseFuture> {
        let requests = self.requests.as_mut()?;
        let Poll::Ready(Ok(())) = requests.poll_ready(&mut context()) else {
            return None;
        };
        let (request, body) = (self.script.request(self.backend)?, &self.script.body);
        let (response, mut stream) = requests.send_request(request, body.is_empty()).ok()?;
        if !body.is_empty() {
            stream.send_data(body.clone(), true).ok()?;
        }
        Some(response)
    }

    fn advance(&mut self, progress: &mut Progress, output: &mut Vec<u8>) {
        self.poll_connection();
        if let Poll::Ready(Err(error)) = self.poll_answer(progress) {
            progress.fail(failure(&error, progress.step));
        }
        // Reading the answer may have opened a window, or ended the last stream before a GOAWAY.
        self.poll_connection();
        if self.connection.is_none() {
            progress.fail(DataFailure::Closed(progress.step));
        }
        self.pipe.move_written(output);
    }

    /// An error of the connection also reaches its stream, and is reported from there.
    fn poll_connection(&mut self) {
        while let Some(connection) = &mut self.connection {
            let unread = self.pipe.unread_bytes();
            if Pin::new(connection).poll(&mut context()).is_ready() {
                self.connection = None;
            } else if [0, unread].contains(&self.pipe.unread_bytes()) {
                return;
            }
        }
    }

    fn poll_answer(&mut self, progress: &mut Progress) -> Poll<Result<(), h2::Error>> {
        let context = &mut context();
        if let Stream::Head(response) = &mut self.stream {
            let (head, body) = std::task::ready!(Pin::new(response).poll(context))?.into_parts();
            progress.step = Step::RestOfAnswer;
            match &self.script.judge {
                Judge::Http(wanted) => self.answer.status(wanted, head.status.as_u16(), progress),
                Judge::Grpc => self.call.head(&head, progress),
            }
            self.stream = Stream::Body(body);
        }
        let Stream::Body(body) = &mut self.stream else {
            return Poll::Pending;
        };
        while let Some(piece) = std::task::ready!(body.poll_data(context)) {
            let piece = piece?;
            body.flow_control().release_capacity(piece.len())?;
            match &self.script.judge {
                Judge::Http(wanted) => self.answer.body(wanted, &piece, progress),
                Judge::Grpc => self.call.body(&piece, progress),
            }
            if progress.next == Next::Reset {
                return Poll::Ready(Ok(()));
            }
        }
        let trailers = std::task::ready!(body.poll_trailers(context))?;
        match &self.script.judge {
            Judge::Http(wanted) => self.answer.end(wanted, progress),
            Judge::Grpc => progress.judge(std::mem::take(&mut self.call).end(trailers.as_ref())),
        }
        self.stream = Stream::Idle;
        progress.finish(self.script.reuse);
        Poll::Ready(Ok(()))
    }
}

fn failure(error: &h2::Error, step: Step) -> DataFailure {
    match error.reason() {
        Some(Reason::NO_ERROR) if error.is_go_away() => DataFailure::Closed(step),
        Some(Reason::HTTP_1_1_REQUIRED) => DataFailure::Malformed(Malformed::NotHttp2),
        Some(_) if error.is_reset() && error.is_remote() => DataFailure::Reset(step),
        _ => MALFORMED,
    }
}
