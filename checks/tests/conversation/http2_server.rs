//! An HTTP/2 server in memory, and single frames for what no server would send.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::RecvStream;
use h2::server::{Connection, SendResponse};
use http::{Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use crate::*;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const CONTINUATION: u8 = 9;
pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;

pub fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
}

/// On the first stream, as literals.
pub fn headers(flags: u8, fields: &[(&str, &str)]) -> Vec<u8> {
    let block = fields.iter().flat_map(|(name, value)| {
        let (name, value) = (name.as_bytes(), value.as_bytes());
        [&[0, name.len() as u8], name, &[value.len() as u8], value].concat()
    });
    frame(HEADERS, END_HEADERS | flags, 1, &block.collect::<Vec<_>>())
}

/// A server's preface, and then `frames`.
pub fn script(frames: &[Vec<u8>]) -> Vec<u8> {
    [frame(SETTINGS, 0, 0, &[]), frames.concat()].concat()
}

pub fn poll<T>(future: impl Future<Output = T>) -> Option<T> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

pub struct Server {
    pub connection: Connection<DuplexStream, Bytes>,
    wire: DuplexStream,
    requests: Vec<(Request<RecvStream>, SendResponse<Bytes>)>,
    /// The client has sent GOAWAY, with no error.
    pub has_ended: bool,
}

impl Server {
    pub fn new(client: &mut Conversation) -> Self {
        let (mut wire, socket) = tokio::io::duplex(1 << 20);
        poll(wire.write_all(&sent(client))).unwrap().unwrap();
        let mut handshake = h2::server::handshake(socket);
        Self {
            connection: poll(Pin::new(&mut handshake)).unwrap().unwrap(),
            wire,
            requests: Vec::new(),
            has_ended: false,
        }
    }

    /// Passes bytes both ways until there are none.
    pub fn talk(&mut self, client: &mut Conversation) {
        while !self.has_ended {
            poll(self.wire.write_all(&sent(client))).unwrap().unwrap();
            match poll(self.connection.accept()) {
                Some(Some(request)) => {
                    self.requests.push(request.unwrap());
                    continue;
                }
                Some(None) => self.has_ended = true,
                None => {}
            }
            let mut bytes = [0; 1220];
            let mut is_silent = true;
            while let Some(Ok(length @ 1..)) = poll(self.wire.read(&mut bytes)) {
                client.receive(&bytes[..length]);
                is_silent = false;
            }
            if is_silent {
                return;
            }
        }
    }

    pub fn accept(
        &mut self,
        client: &mut Conversation,
    ) -> (Request<RecvStream>, SendResponse<Bytes>) {
        self.talk(client);
        self.requests.pop().expect("no request has come")
    }

    /// Answers the next request, and returns it.
    pub fn answer(&mut self, client: &mut Conversation, status: u16, body: &str) -> Request<()> {
        let (request, mut respond) = self.accept(client);
        let response = Response::builder().status(status).body(()).unwrap();
        let mut stream = respond.send_response(response, false).unwrap();
        stream.send_data(body.to_owned().into(), true).unwrap();
        drop((stream, respond));
        let request = request.map(drop);
        self.talk(client);
        request
    }
}
