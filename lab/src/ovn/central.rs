//! OVN's databases and northd.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Shell, Suite};
use crate::netns::Netns;
use crate::process::Process;
use crate::wait::{WAIT_TIMEOUT, wait_for};

const FIRST_PORT: usize = 6642;
const FIRST_RAFT_PORT: usize = 6700;
/// Makes two authorities, and from the first a certificate each for `server` and `client`.
const MAKE_PKI: &str = r#"
    pki() { sh "$USR/bin/ovs-pki" --dir="$PWD/pki" --log="$PWD/pki.txt" --bits=2048 --batch "$@"; }
    pki init
    pki --unique req+sign server switch
    pki req+sign client switch
    for server in sb*.ctl; do
        ovs-appctl -t "$PWD/$server" ovsdb-server/add-remote db:OVN_Southbound,SB_Global,connections
    done
    ovn-sbctl set-ssl "$PWD"/{server-privkey.pem,server-cert.pem,pki/switchca/cacert.pem}"#;

/// A `Service_Monitor` row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Monitor {
    pub address: SocketAddr,
    pub protocol: String,
    /// Empty until someone writes it.
    pub status: String,
}

/// The Northbound database, northd, and a Southbound database of one server or a cluster.
pub struct Central {
    pub(super) shell: Shell,
    /// `None` while one is stopped.
    servers: Vec<Option<Process>>,
    _daemons: Vec<Process>,
}

impl Central {
    pub fn start(netns: &Netns) -> Result<Self> {
        Self::with_servers(netns, 1)
    }

    /// More than one server makes a cluster.
    pub fn with_servers(netns: &Netns, count: usize) -> Result<Self> {
        Self::of_suite(netns, count, Suite::usual()?)
    }

    /// As [`with_servers`](Self::with_servers), whatever `OVN_SUITE` says.
    pub fn of_suite(netns: &Netns, count: usize, suite: Suite) -> Result<Self> {
        let mut shell = Shell::new(netns, suite)?;
        let sockets = (0..count).map(|it| format!("unix:{}/sb{it}.sock", shell.dir.display()));
        shell.southbound = Vec::from_iter(sockets).join(",");
        shell.run("ovsdb-tool create nb.db $USR/share/ovn/ovn-nb.ovsschema")?;
        let northbound = shell.daemon("nb", "ovsdb-server nb.db --remote=punix:$PWD/nb.sock")?;
        let mut central = Self {
            shell,
            servers: Vec::from_iter((0..count).map(|_| None)),
            _daemons: vec![northbound],
        };
        let schema = "$USR/share/ovn/ovn-sb.ovsschema";
        let raft = |number| format!("tcp:127.0.0.1:{}", FIRST_RAFT_PORT + number);
        for number in 0..count {
            let (own, first) = (raft(number), raft(0));
            central.run(&match (count, number) {
                (1, _) => format!("ovsdb-tool create sb0.db {schema}"),
                (_, 0) => format!("ovsdb-tool create-cluster sb0.db {schema} {own}"),
                _ => format!("ovsdb-tool join-cluster sb{number}.db OVN_Southbound {own} {first}"),
            })?;
            central.start_server(number)?;
        }
        let northd = "ovn-northd --ovnnb-db=$OVN_NB_DB --ovnsb-db=$OVN_SB_DB";
        let northd = central.shell.daemon("northd", northd)?;
        central._daemons.push(northd);
        central.run("ovn-nbctl init; ovn-nbctl --wait=sb sync")?;
        Ok(central)
    }

    /// Runs a bash script in which `ovn-nbctl`, `ovn-sbctl` and the like reach this OVN. It runs in
    /// the folder of [`path`](Self::path), and `$USR` is the packages' `/usr`.
    pub fn run(&self, script: &str) -> Result<String> {
        self.shell.run(script)
    }

    /// The command that [`run`](Self::run) would run.
    pub fn command(&self, script: &str) -> Command {
        self.shell.command(script)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.shell.dir.join(file)
    }

    /// The Unix sockets of all Southbound servers, which every namespace can reach.
    pub fn unix(&self) -> &str {
        &self.shell.southbound
    }

    /// The same over TCP, from OVN's own namespace.
    pub fn tcp(&self) -> String {
        let server = |number| format!("tcp:127.0.0.1:{}", FIRST_PORT + number);
        Vec::from_iter((0..self.servers.len()).map(server)).join(",")
    }

    /// Lets `ovn-sbctl set-connection` add listeners, with TLS if they wish. The folder gets
    /// `client-privkey.pem`, `client-cert.pem` and `pki/switchca/cacert.pem`, and in
    /// `pki/controllerca/` an authority that has signed nothing.
    pub fn make_pki(&self) -> Result<()> {
        self.run(MAKE_PKI).map(drop)
    }

    /// Starts a Southbound server on the file `sbNUMBER.db`, and waits until it has its data.
    pub fn start_server(&mut self, number: usize) -> Result<()> {
        let (name, port) = (format!("sb{number}"), FIRST_PORT + number);
        let command = format!(
            "ovsdb-server {name}.db --remote=punix:$PWD/{name}.sock --remote=ptcp:{port}:127.0.0.1 \
             --private-key=db:OVN_Southbound,SSL,private_key \
             --certificate=db:OVN_Southbound,SSL,certificate --ca-cert=db:OVN_Southbound,SSL,ca_cert"
        );
        self.servers[number] = Some(self.shell.daemon(&name, &command)?);
        let wait = format!("ovsdb-client wait unix:$PWD/{name}.sock OVN_Southbound connected");
        self.run(&wait).map(drop)
    }

    pub fn kill_server(&mut self, number: usize) {
        self.servers[number] = None;
    }

    /// Freezes a Southbound server, or lets it go on.
    pub fn pause_server(&self, number: usize, on: bool) -> Result<()> {
        let server = self.servers[number].as_ref();
        server.context("the server is stopped")?.pause(on)
    }

    /// Waits until a server leads the cluster, and returns its number.
    pub fn leader(&self) -> Result<usize> {
        let leads = |number: &usize| {
            let ask =
                format!("ovs-appctl -T 2 -t $PWD/sb{number}.ctl cluster/status OVN_Southbound");
            self.run(&ask).is_ok_and(|it| it.contains("Role: leader"))
        };
        wait_for("a leader", WAIT_TIMEOUT, || {
            (0..self.servers.len()).find(leads).context("there is none")
        })
    }

    pub fn monitors(&self) -> Result<Vec<Monitor>> {
        let table = self.run(
            "ovn-sbctl --format=csv --data=bare --no-headings \
             --columns=ip,port,protocol,status list Service_Monitor",
        )?;
        let parse = |line: &str| {
            let [ip, port, protocol, status] = Vec::from_iter(line.split(','))[..] else {
                anyhow::bail!("{line:?} is not a row of four columns");
            };
            Ok(Monitor {
                address: SocketAddr::new(ip.parse::<IpAddr>()?, port.parse()?),
                protocol: protocol.to_owned(),
                status: status.to_owned(),
            })
        };
        table.lines().map(parse).collect()
    }

    /// Whether `address` has rows, and all have this status.
    pub fn has_status(&self, address: SocketAddr, status: &str) -> Result<bool> {
        let mut rows = self.monitors()?;
        rows.retain(|row| row.address == address);
        Ok(!rows.is_empty() && rows.iter().all(|row| row.status == status))
    }

    /// Waits until [`has_status`](Self::has_status) is true.
    pub fn wait_status(&self, address: SocketAddr, status: &str) -> Result<()> {
        wait_for(
            &format!("{address} to be {status:?} in OVN"),
            WAIT_TIMEOUT,
            || {
                ensure!(
                    self.has_status(address, status)?,
                    "it has {:#?}",
                    self.monitors()?
                );
                Ok(())
            },
        )
    }
}
