//! A backend's answer to each type of check that carries data. An input is four bytes, which choose
//! the check, the [`Layer`], the size of the segments and the end, and then the answer.

use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use evpulse_checks::conversation::{
    Conversation, Conversations, Endpoints, Next, Resumption, Verdict,
};
use evpulse_engine::{
    Application, DataCheck, DnsCheck, ExpectCheck, Expected, GrpcCheck, HttpCheck, Protocol,
    RecordType, Secret, TlsOptions, TlsProfile,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection};

const PROFILE: &str = "profile";
/// An Ed25519 key in PKCS #8, up to its 32 bytes.
const KEY_PREFIX: &[u8] = b"\x30\x2e\x02\x01\0\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const MAX_HELD_BYTES: usize = 2 << 20;

/// Seeds choose by position, so add to the end.
pub fn checks() -> Vec<DataCheck> {
    let http = |http2, reuse, body: Option<&str>, regex: Option<&str>| {
        DataCheck::plain(Application::Http(HttpCheck {
            http2,
            reuse,
            body: body.map(Into::into),
            body_regex: regex.map(Into::into),
            ..HttpCheck::default()
        }))
    };
    let over = |transport, application| DataCheck {
        transport,
        ..DataCheck::plain(application)
    };
    let expect = |send: &str, expect| {
        let (send, expect) = (Secret::new(send), Some(expect));
        Application::Expect(ExpectCheck { send, expect })
    };
    let dns = |record, answer: &str| {
        Application::Dns(DnsCheck {
            name: "a.".into(),
            record,
            answer: Some(answer.into()),
            ..DnsCheck::default()
        })
    };
    let (service, reuse) = (String::new(), true);
    vec![
        http(false, false, None, None),
        http(false, true, Some("ready"), Some(r"\bup\b|[0-9]$")),
        http(true, false, None, None),
        http(true, true, Some("ready"), Some("(?s)r.*y")),
        over(
            Protocol::Tcp,
            Application::Grpc(GrpcCheck { service, reuse }),
        ),
        over(
            Protocol::Tcp,
            expect("", Expected::Regex(r"^220 .*\n".into())),
        ),
        over(
            Protocol::Udp,
            expect("ping", Expected::Bytes("pong".into())),
        ),
        over(Protocol::Udp, dns(RecordType::A, "10.0.0.1")),
        over(Protocol::Udp, dns(RecordType::Srv, "b.a.")),
        over(Protocol::Tcp, dns(RecordType::Txt, "text")),
    ]
}

/// Where the answer goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layer {
    Plain,
    InsideTls,
    InPlaceOfTls,
    /// It is the backend's certificate, and the authority's too, whose last byte may differ.
    Certificate,
}

pub fn answer(input: &[u8]) -> bool {
    static CHECKS: LazyLock<Vec<Arc<DataCheck>>> =
        LazyLock::new(|| checks().into_iter().map(Arc::new).collect());
    // It keeps the compiled expressions.
    static CONVERSATIONS: LazyLock<Mutex<Conversations>> = LazyLock::new(Mutex::default);

    let Some((&[check, layer, size, end], answer)) = input.split_first_chunk() else {
        return false;
    };
    let mut check = CHECKS[usize::from(check) % CHECKS.len()].clone();
    let layer = match layer {
        _ if check.transport == Protocol::Udp => Layer::Plain,
        1 => Layer::InsideTls,
        2 => Layer::InPlaceOfTls,
        3 => Layer::Certificate,
        _ => Layer::Plain,
    };
    let mut conversations = CONVERSATIONS.lock().unwrap_or_else(PoisonError::into_inner);
    if layer != Layer::Plain {
        Arc::make_mut(&mut check).tls = Some(TlsOptions {
            profile: (layer == Layer::Certificate).then(|| PROFILE.into()),
            server_name: Some("a.example".into()),
        });
    }
    if layer == Layer::Certificate {
        let mut authority = answer.to_vec();
        authority
            .last_mut()
            .into_iter()
            .for_each(|it| *it ^= end & 1);
        let profile = TlsProfile {
            authorities: vec![authority],
            client: None,
        };
        conversations.set_profiles([(PROFILE.into(), profile.into())].into());
    }
    let mut run = |size: usize| {
        let endpoints = Endpoints {
            source: ([10, 0, 0, 250], 40000).into(),
            backend: ([10, 0, 0, 1], 80).into(),
        };
        let started = conversations.start(&check, endpoints, 0, &mut Resumption::default());
        let mut watched = Watched::new(started.ok()?);
        let mut server = match layer {
            Layer::Plain | Layer::InPlaceOfTls => None,
            Layer::InsideTls => Some(handshake(&mut watched, b"any", end)),
            Layer::Certificate => {
                handshake(&mut watched, answer, end);
                let is_trusted = !watched.conversation.is_handshaking();
                return watched
                    .finish(end)
                    .map(|it| if is_trusted { Ok(()) } else { it });
            }
        };
        for piece in answer.chunks(size) {
            match &mut server {
                Some(server) => {
                    server.writer().write_all(piece).unwrap();
                    watched.receive(&flight(server));
                }
                None => watched.receive(piece),
            }
        }
        watched.finish(end)
    };
    let verdict = run(if size == 0 { usize::MAX } else { size.into() });
    let is_http1 = matches!(
        check.application,
        Application::Http(HttpCheck { http2: false, .. })
    );
    if is_http1 && layer == Layer::Plain {
        assert_eq!(run(usize::MAX), verdict, "the segments changed the verdict");
    }
    if layer != Layer::Plain {
        conversations.prune();
    }
    verdict == Some(Ok(()))
}

/// A conversation whose promises are checked at each step.
struct Watched {
    conversation: Conversation,
    first_verdict: Option<Verdict>,
    is_judged: bool,
}

impl Watched {
    fn new(conversation: Conversation) -> Self {
        Self {
            conversation,
            first_verdict: None,
            is_judged: false,
        }
    }

    fn receive(&mut self, bytes: &[u8]) {
        self.step(|it| it.receive(bytes));
        if self.conversation.next() == Next::Keep {
            self.is_judged = false;
            self.step(Conversation::ask_again);
        }
    }

    fn finish(mut self, end: u8) -> Option<Verdict> {
        match end >> 6 {
            0 => self.step(Conversation::peer_closed),
            1 => self.step(Conversation::peer_reset),
            _ => drop(self.conversation.time_out()),
        }
        assert!(matches!(
            self.conversation.next(),
            Next::Close | Next::Reset
        ));
        assert_eq!(self.conversation.take_verdict(), None);
        self.first_verdict
    }

    fn step(&mut self, step: impl FnOnce(&mut Conversation)) {
        let it = &mut self.conversation;
        let (was_over, queued) = (
            matches!(it.next(), Next::Close | Next::Reset),
            it.output().len(),
        );
        step(it);
        assert!(
            !was_over || it.output().len() == queued,
            "it spoke after closing"
        );
        if let Some(verdict) = it.take_verdict() {
            assert!(
                !std::mem::replace(&mut self.is_judged, true),
                "a second verdict"
            );
            self.first_verdict.get_or_insert(verdict);
        }
        assert!(
            self.is_judged || it.next() == Next::Wait,
            "it ended with no verdict"
        );
        assert!(it.held_bytes() <= MAX_HELD_BYTES);
    }
}

fn handshake(client: &mut Watched, certificate: &[u8], options: u8) -> ServerConnection {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    let provider = rustls::crypto::ring::default_provider();
    let key = PrivateKeyDer::try_from([KEY_PREFIX, &[7; 32]].concat()).unwrap();
    let key = provider.key_provider.load_private_key(key).unwrap();
    let identity = CertifiedKey::new(vec![certificate.to_vec().into()], key);
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[rustls::ALL_VERSIONS[usize::from(options >> 1 & 1)]])
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let mut server = ServerConnection::new(config.into()).unwrap();
    server.set_buffer_limit(None);
    for _ in 0..2 {
        let sent = std::mem::take(client.conversation.output());
        if server.read_tls(&mut &sent[..]).is_ok() && server.process_new_packets().is_ok() {
            client.receive(&flight(&mut server));
        }
    }
    server
}

fn flight(server: &mut ServerConnection) -> Vec<u8> {
    let mut bytes = Vec::new();
    while server.wants_write() {
        server.write_tls(&mut bytes).unwrap();
    }
    bytes
}
