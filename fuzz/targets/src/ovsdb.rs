//! What an OVSDB server sends. An input is all that it says on one connection. After a first line
//! `interconnect` or `survey`, it is said on that connection and not on the session's.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::{Arc, mpsc};

use evpulse::clock;
use evpulse::state::objects::Drains;
use evpulse_config::ovn::Remote;
use evpulse_config::{Config, pool_json, restore_pool};
use evpulse_engine::output::{PoolUpdate, WriterRole};
use evpulse_engine::{Origin, PoolOffer};
use evpulse_outputs::ovn::exchange::{LinkExchange, Selections};
use evpulse_outputs::ovn::session::{Session, SideConnections};
use evpulse_outputs::ovn::zone_pools::ZonePools;
use evpulse_outputs::{Changes, Desired, Pools};
use tokio::io::{self, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};

use crate::config::{importing_catalog, run};
use crate::split;

/// A server on an abstract socket of this process's own, which leaves no file behind.
struct Server {
    listener: tokio::net::UnixListener,
    remote: Remote,
    runtime: Runtime,
}

#[derive(Clone, Copy)]
enum Side {
    Interconnect,
    Survey,
}

thread_local! {
    static SERVER: Server = Server::new();
}

pub fn replies(input: &[u8]) -> bool {
    SERVER.with(|server| {
        match split(input) {
            (b"interconnect", rest) => return server.side_connection(rest, Side::Interconnect),
            (b"survey", rest) => return server.side_connection(rest, Side::Survey),
            _ => {}
        }
        let mut catalog = importing_catalog();
        let offers = server.session(input, &catalog.config());
        // Whatever the rows hold, the pools that are made of them are well formed.
        for offer in &offers {
            if let PoolOffer::Put(pool) = offer {
                let restored = restore_pool(&pool_json(pool), "ovn").map(|it| it.object);
                assert_eq!(restored.as_ref(), Ok(&**pool));
            }
        }
        if offers.is_empty() {
            return false;
        }
        catalog.import(offers.into_iter().map(|it| (Origin::Ovn, it)).collect());
        // With its pools running, a session has verdicts to write.
        server.session(input, &catalog.config());
        true
    })
}

impl Server {
    fn new() -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let name = format!("evpulse-fuzz-{}", std::process::id());
        let address = SocketAddr::from_abstract_name(&name).unwrap();
        let listener = UnixListener::bind_addr(&address).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self {
            listener: runtime.block_on(async { listener.try_into() }).unwrap(),
            remote: Remote::Unix(format!("\0{name}").into()),
            runtime,
        }
    }

    /// Says `input` and hangs up. It gives what the session has offered.
    fn session(&self, input: &[u8], config: &Config) -> Vec<PoolOffer> {
        let (offer, offers) = mpsc::channel();
        let zone_pools = ZonePools::new(Arc::new(move |it| drop(offer.send(it))), Vec::new());
        let (mut pools, mut changes) = (Pools::default(), Changes::default());
        for state in run(config, &Drains::new(), &[]) {
            pools.apply(PoolUpdate::Put(state), &mut changes, clock::now());
        }
        let (host, pools, changes, role) = (&config.host, &pools, &changes, WriterRole::Alone);
        let exchange = LinkExchange::default();
        exchange.post(
            Desired {
                host,
                pools,
                changes,
                role,
            },
            true,
        );
        let client = async {
            let side = SideConnections::default();
            let mut session = Session::open(&self.remote, &host.ovn, &side, clock::now).await?;
            session
                .run(&zone_pools, &exchange, &mut Selections::default())
                .await
        };
        let (Err(error), _) = self
            .runtime
            .block_on(async { tokio::join!(client, self.say(input)) });
        assert_harmless(&format!("{error:#}"));
        offers.try_iter().flatten().collect()
    }

    /// Says `input` on one side connection, while the other has no server. True if all of it was read.
    fn side_connection(&self, input: &[u8], side: Side) -> bool {
        let mut sections = importing_catalog().config().host.ovn.clone();
        let southbound = match side {
            Side::Interconnect => {
                sections[0].database.ic_southbound = vec![self.remote.clone()];
                Remote::Unix(format!("\0evpulse-fuzz-{}-absent", std::process::id()).into())
            }
            Side::Survey => self.remote.clone(),
        };
        let connections = SideConnections::default();
        self.runtime.block_on(async {
            tokio::select! {
                never = connections.run(&southbound, &sections, clock::now) => match never {},
                _ = self.say(input) => {}
            }
        });
        let [interconnect, survey] = connections.errors();
        let error = match side {
            Side::Interconnect => interconnect,
            Side::Survey => survey,
        };
        let error = error.expect("a connection that has ended has an error");
        assert_harmless(&error);
        error.ends_with("it closed the connection")
    }

    /// Says `input` to the next client, and ends when that has hung up.
    async fn say(&self, input: &[u8]) -> io::Result<u64> {
        let (mut stream, _) = self.listener.accept().await?;
        stream.write_all(input).await?;
        stream.shutdown().await?;
        io::copy(&mut stream, &mut io::sink()).await
    }
}

fn assert_harmless(error: &str) {
    assert!(
        !error.contains('\x1b'),
        "a peer reaches the terminal: {error:?}"
    );
}
