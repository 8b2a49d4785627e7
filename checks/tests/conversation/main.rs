//! Conversations with scripted bytes, and with servers that live in memory.

mod curl;
mod dns;
mod expect;
mod grpc;
mod http1;
mod http2;
mod http2_server;
mod tls;
mod tls_server;

use std::sync::Arc;

use evpulse_checks::conversation::{
    Conversation, Conversations, Endpoints, Next, Resumption, Unavailable, Verdict,
};
use evpulse_engine::{Application, DataCheck, DataFailure, HttpCheck, Malformed};

const TOKEN: u32 = 0x1234_abcd;
const USER_AGENT: &str = concat!("evpulse/", env!("CARGO_PKG_VERSION"));

fn ipv4() -> Endpoints {
    Endpoints {
        source: "10.0.0.250:40000".parse().unwrap(),
        backend: "10.0.0.1:8080".parse().unwrap(),
    }
}

fn ipv6() -> Endpoints {
    Endpoints {
        source: "[fd00::250]:40000".parse().unwrap(),
        backend: "[fd00::1]:8080".parse().unwrap(),
    }
}

fn http(change: impl FnOnce(&mut HttpCheck)) -> DataCheck {
    let mut check = HttpCheck::default();
    change(&mut check);
    DataCheck::plain(Application::Http(check))
}

fn try_start(check: &DataCheck, endpoints: Endpoints) -> Result<Conversation, Unavailable> {
    let check = Arc::new(check.clone());
    Conversations::default().start(&check, endpoints, TOKEN, &mut Resumption::default())
}

fn start(check: &DataCheck) -> Conversation {
    try_start(check, ipv4()).unwrap()
}

fn sent(conversation: &mut Conversation) -> Vec<u8> {
    std::mem::take(conversation.output())
}

fn sent_text(conversation: &mut Conversation) -> String {
    String::from_utf8(sent(conversation)).unwrap()
}

type Outcome = (Option<Verdict>, Next);

const WAITING: Outcome = (None, Next::Wait);
const PASSED: Outcome = (Some(Ok(())), Next::Close);
const KEPT: Outcome = (Some(Ok(())), Next::Keep);

fn failed(failure: DataFailure) -> Outcome {
    (Some(Err(failure)), Next::Close)
}

fn malformed(how: Malformed) -> Outcome {
    failed(DataFailure::Malformed(how))
}

fn refused(limit: Malformed) -> Outcome {
    (Some(Err(DataFailure::Malformed(limit))), Next::Reset)
}

fn outcome(conversation: &mut Conversation) -> Outcome {
    (conversation.take_verdict(), conversation.next())
}

fn give(conversation: &mut Conversation, bytes: impl AsRef<[u8]>) -> Outcome {
    conversation.receive(bytes.as_ref());
    outcome(conversation)
}

/// What comes of `answer`, which must be the same however it is cut into segments.
#[track_caller]
fn answered(check: &DataCheck, answer: impl AsRef<[u8]>) -> Outcome {
    let answer = answer.as_ref();
    let whole = give(&mut start(check), answer);
    for size in [1, 2, 7, 1220] {
        let mut conversation = start(check);
        (answer.chunks(size)).for_each(|piece| conversation.receive(piece));
        assert_eq!(outcome(&mut conversation), whole, "in pieces of {size}");
    }
    whole
}
