//! Members of etcd that fail in ways which the lab cannot bring about in a real one.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};

use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{HeaderMap, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpSocket};

use super::*;
use crate::record;
use evpulse_config::{Document, Draft};
use evpulse_engine::Pool;
use evpulse_engine::fleet::{HostRecord, Meta, Participation, Presence, Record};

/// In protobuf: the lease 7, which has 5 s to live.
const LEASE: &[u8] = &[0x10, 7, 0x18, 5];
/// A transaction's one range, with no key in it.
const NOTHING_FOUND: &[u8] = &[0x1a, 2, 0x0a, 0];

/// It grants and renews every lease.
struct Member {
    /// Its answer to a read. With `None`, it is waiting to catch up with its cluster.
    read: Option<Vec<u8>>,
    lease_calls: usize,
}

/// The frames of a gRPC answer.
struct Answer(VecDeque<Frame<Bytes>>);

impl Body for Answer {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop_front().map(Ok))
    }
}

async fn answer(
    member: Arc<Mutex<Member>>,
    call: hyper::Request<Incoming>,
) -> Result<Response<Answer>> {
    let message = if call.uri().path().contains("Lease") {
        member.lock().unwrap().lease_calls += 1;
        Some(LEASE.to_vec())
    } else {
        member.lock().unwrap().read.clone()
    };
    let Some(message) = message else {
        return std::future::pending().await;
    };
    let data = [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat();
    let ok = HeaderMap::from_iter([("grpc-status".parse()?, 0.into())]);
    let frames = [Frame::data(data.into()), Frame::trailers(ok)];
    Ok(Response::new(Answer(frames.into())))
}

fn session(endpoints: &[String]) -> Session {
    let document = Document::new("test", format!("fleet.etcd = {endpoints:?}").into()).unwrap();
    let settings = Draft::config_of(&document)
        .unwrap()
        .host
        .fleet
        .clone()
        .unwrap();
    let channels = (mpsc::unbounded_channel().1, Arc::default());
    Session::new(&settings, ("hv1", String::new()), channels, || Time::ZERO)
}

async fn connect() -> Result<(Arc<Mutex<Member>>, Session, Etcd)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let endpoint = format!("http://{}", listener.local_addr()?);
    let member = Arc::new(Mutex::new(Member {
        read: Some(NOTHING_FOUND.to_vec()),
        lease_calls: 0,
    }));
    let served = member.clone();
    tokio::spawn(async move {
        let stream = TokioIo::new(listener.accept().await.unwrap().0);
        let service = service_fn(move |call| answer(served.clone(), call));
        let server = http2::Builder::new(TokioExecutor::new());
        server.serve_connection(stream, service).await
    });
    let session = session(std::slice::from_ref(&endpoint));
    let etcd = Etcd::connect(&endpoint, &session.settings).await?;
    Ok((member, session, etcd))
}

#[tokio::test]
async fn a_lease_is_not_renewed_through_a_member_that_lags() -> Result<()> {
    let (member, mut session, mut etcd) = connect().await?;
    let mut renew = async || {
        session.renew_at = Time::ZERO;
        session.keep_lease(&mut etcd).await
    };
    renew().await?;
    renew().await?;
    member.lock().unwrap().read = None;
    assert!(
        renew()
            .await
            .unwrap_err()
            .to_string()
            .contains("did not answer")
    );
    assert_eq!(member.lock().unwrap().lease_calls, 2);
    Ok(())
}

#[tokio::test]
async fn an_answer_just_past_the_limit_or_short_of_a_key_is_refused() -> Result<()> {
    let (member, _, mut etcd) = connect().await?;
    // An unknown field of 4 MiB less 9 bytes, which with its own 5 and the range's 4 is the limit.
    let padding = [&[0x7a, 0xf7, 0xff, 0xff, 0x01], &vec![0; (4 << 20) - 9][..]].concat();
    let largest = [NOTHING_FOUND, &padding].concat();
    let mut get = async |read: Vec<u8>| {
        member.lock().unwrap().read = Some(read);
        let pairs = etcd.get(&[Key::Epoch]).await;
        pairs.map_or_else(|error| error.to_string(), |pairs| format!("{pairs:?}"))
    };
    assert_eq!(get(largest.clone()).await, "[None]");
    assert_eq!(
        get([&largest[..], &[0]].concat()).await,
        "it sent an answer of over 4 MiB"
    );
    assert_eq!(get(Vec::new()).await, "it did not answer for each key");
    Ok(())
}

#[tokio::test]
async fn an_apply_that_the_fleet_has_no_room_for_is_refused() -> Result<()> {
    let (_, _, mut etcd) = connect().await?;
    let presence = Presence {
        part: Participation::Observing,
        ipv4: true,
        ipv6: true,
        vteps: 1,
    };
    let (mut mirror, mut host) = (Mirror::default(), HostRecord::default());
    host.tenants.insert("blue".into(), presence);
    for (key, value) in [
        (
            Key::Host("hv1".into()),
            record::encode(&Record::Host(host.into())),
        ),
        (Key::Writer("junk".into()), vec![0; 112 << 20]),
    ] {
        mirror.apply(
            key.clone(),
            Some(record::stored(&key, Meta::default(), &value)),
        );
    }
    let pool = Pool::new("web".into(), "blue".into(), [([198, 18, 0, 11], 80).into()]);
    let request = Request::Apply(vec![pool]);
    let refusal = request.carry_out(&mut etcd, &mirror, 3).await.unwrap_err();
    assert!(matches!(refusal, Refusal::Conflict(_)));
    assert!(refusal.to_string().contains("over 112 MiB"), "{refusal}");
    Ok(())
}

/// A host that took etcd for unreachable would advertise its sources without claiming them.
#[tokio::test]
async fn etcd_is_unreachable_only_when_every_member_has_failed() -> Result<()> {
    // These refuse connections, and no other test can take their ports.
    let dead = [TcpSocket::new_v4()?, TcpSocket::new_v4()?];
    let mut endpoints = Vec::new();
    for socket in &dead {
        socket.bind(([127, 0, 0, 1], 0).into())?;
        endpoints.push(format!("http://{}", socket.local_addr()?));
    }
    let (mut session, (messages, inbox)) = (session(&endpoints), mpsc::unbounded_channel());
    let _ = messages.send(Message::Commands(Vec::new()));
    session.inbox = inbox;
    let updates = session.updates.clone();
    let after_each_failure = async {
        let mut seen = Vec::new();
        while seen.len() < dead.len() {
            seen.push(updates.next().await.status.unreachable);
        }
        anyhow::Ok(seen)
    };
    tokio::select! {
        biased;
        seen = after_each_failure => assert_eq!(seen?, [false, true]),
        () = session.run() => panic!("the session ended"),
    }
    Ok(())
}
