//! What an OVSDB server sends. An input is all that it says on one connection.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;

use evpulse::config::ovn::Remote;
use evpulse::config::{Config, Document, Draft, Kind, Ovn, Spec};
use evpulse::imports::Importer;
use evpulse::output::ovn::link::Progress;
use evpulse::output::ovn::session::Session;
use evpulse::output::ovn::zone_pools::ZonePools;
use tokio::io::{self, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

use crate::config::{RUNNING, snapshot};

const SECTION: &str = "[[ovn]]\nsouthbound = 'unix:/unused'\nzone = 'z'\ntenant = 'blue'";

/// A server on an abstract socket of this process's own, which leaves no file behind.
struct Server {
    listener: tokio::net::UnixListener,
    remote: Remote,
    sections: Vec<Ovn>,
    runtime: Runtime,
}

thread_local! {
    static SERVER: Server = Server::new();
}

pub fn replies(input: &[u8]) -> bool {
    SERVER.with(|server| {
        let (outline, config) = &*RUNNING;
        let origin = Document::label("ovn".into());
        // Whatever the rows hold, the pools that are made of them are well formed.
        let read = |json: &String| match Spec::restore(Kind::Pool, json, &origin) {
            Ok(Spec::Pool(pool)) => pool,
            other => panic!("{json} is read as {other:?}"),
        };
        let offered = server.session(input, config.clone());
        if offered.is_empty() {
            return false;
        }
        let own = outline.specs(config, |_, _| Some(&origin)).unwrap();
        let (joined, _) = outline.admit(own, offered.iter().map(read).collect(), |_| false);
        // With its pools running, a session has verdicts to write.
        server.session(input, joined.expect("the host's own pools are left"));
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
        let document = Document::new("section", SECTION.into()).unwrap();
        Self {
            listener: runtime.block_on(async { listener.try_into() }).unwrap(),
            remote: Remote::Unix(format!("\0{name}").into()),
            sections: Draft::config_of(&document).unwrap().ovn,
            runtime,
        }
    }

    /// Says `input` and hangs up. It gives the pools that the session last offered.
    fn session(&self, input: &[u8], config: Config) -> Vec<String> {
        let importer = Importer::default();
        let (_open, mut orders) = watch::channel((0, Arc::new(snapshot(config))));
        let client = async {
            let mut session = Session::open(&self.remote, &self.sections).await?;
            let (zone_pools, progress) = (ZonePools::new(importer.clone()), Progress::default());
            session.run(&zone_pools, &mut orders, &progress).await
        };
        let server = async {
            let (mut stream, _) = self.listener.accept().await?;
            stream.write_all(input).await?;
            stream.shutdown().await?;
            io::copy(&mut stream, &mut io::sink()).await
        };
        let (Err(error), _) = self
            .runtime
            .block_on(async { tokio::join!(client, server) });
        assert!(
            !format!("{error:#}").contains('\x1b'),
            "a peer reaches the terminal: {error:?}"
        );
        let pools = importer.take().into_values().flatten();
        pools.map(|pool| pool.to_string()).collect()
    }
}
