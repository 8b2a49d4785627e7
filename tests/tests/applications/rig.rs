//! A lab in which evpulse checks the same backends in many ways at once, each in a pool of its own.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::servers::{Nginx, Server};
use evpulse_lab::{
    Backend, BackendStatus, Certificates, Daemon, Lab, VNI, WAIT_TIMEOUT, pool_config,
    tenant_config, wait_for,
};
use evpulse_tests::addresses;

use crate::scripted::{self, ScriptedServer};

/// The name in the certificate `server`, which also has the addresses of backend 12.
pub const SERVER_NAMES: &str = "DNS:web.example,IP:198.18.0.12,IP:2001:db8:100::12";
/// Quick verdicts. The timeout is the interval, as the details in [`Rig::survive_outages`] say.
pub const QUICK: &str = "interval = '500ms', retry = '50ms', rise = 1, fall = 2, max_age = '20s'";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict<'a> {
    Up,
    /// The reason, and the detail, which is empty if there is none.
    Down(&'a str, &'a str),
}

impl<'a> Verdict<'a> {
    pub fn of(backend: &'a BackendStatus) -> Option<Self> {
        let detail = backend.detail.as_deref();
        match (&*backend.state, &*backend.reason) {
            ("up", "ok") if detail.is_none() => Some(Self::Up),
            ("down", reason) => Some(Self::Down(reason, detail.unwrap_or_default())),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Tls,
    Udp,
}

/// A check of one port in both families, and the verdict that it gives while all is well.
#[derive(Clone, Debug)]
pub struct Case {
    transport: Transport,
    port: u16,
    keys: String,
    verdict: Verdict<'static>,
}

pub fn tcp(port: u16, keys: &str) -> Case {
    Case {
        transport: Transport::Tcp,
        port,
        keys: keys.to_owned(),
        verdict: Verdict::Up,
    }
}

/// A check whose `keys` have it speak TLS.
pub fn tls(port: u16, keys: &str) -> Case {
    Case {
        transport: Transport::Tls,
        ..tcp(port, keys)
    }
}

pub fn udp(port: u16, keys: &str) -> Case {
    Case {
        transport: Transport::Udp,
        ..tcp(port, keys)
    }
}

impl Case {
    pub fn down(self, reason: &'static str, detail: &'static str) -> Self {
        let verdict = Verdict::Down(reason, detail);
        Self { verdict, ..self }
    }
}

pub struct Rig {
    /// On hv1. Until [`check`](Self::check), it does not run.
    pub daemon: Daemon,
    /// The first is backend 12, on hv2. None has a listener of the lab's.
    pub backends: Vec<Backend>,
    /// The authority `ca`, and from it `server` and `client`.
    pub certificates: Certificates,
    /// The keys that every check has.
    pub timing: &'static str,
    pub dataplane_keys: String,
    pub tenant_keys: String,
    cases: Vec<Case>,
    pub lab: Lab,
}

impl Rig {
    pub fn new() -> Result<Self> {
        Self::on(Lab::simulated()?)
    }

    pub fn on(lab: Lab) -> Result<Self> {
        let certificates = Certificates::new(lab.spine(), "tls");
        certificates.add_authority("ca")?;
        certificates.issue("server", "ca", SERVER_NAMES)?;
        certificates.issue("client", "ca", "DNS:evpulse.example")?;
        Ok(Self {
            daemon: Daemon::new(lab.host(1).netns(), "")?,
            backends: vec![lab.backend(2, 12).ports(&[]).start()?],
            certificates,
            timing: QUICK,
            dataplane_keys: String::new(),
            tenant_keys: String::new(),
            cases: Vec::new(),
            lab,
        })
    }

    pub fn add_backend(&mut self, host: u8, id: u8) -> Result<()> {
        let backend = self.lab.backend(host, id).ports(&[]).start()?;
        self.backends.push(backend);
        Ok(())
    }

    pub fn backend(&self) -> &Backend {
        &self.backends[0]
    }

    /// A port of every backend, in both families.
    pub fn addresses(&self, port: u16) -> Vec<SocketAddr> {
        addresses(&Vec::from_iter(&self.backends), port)
    }

    /// The `listen` lines of an nginx `server`: HTTP/1.1 at 80, HTTP/2 without TLS at 81, and both
    /// with the certificate `server` at 443.
    pub fn web_ports(&self) -> String {
        let ports = [(80, ""), (81, "http2"), (443, "ssl http2")];
        let ports = ports.map(|(port, options)| Nginx::listen(port, options));
        ports.concat() + &Nginx::present(&self.certificates, "server")
    }

    /// An nginx `server` on [`web_ports`](Self::web_ports) with these `lines`, which can be made to fail.
    pub fn site(&self, lines: &str) -> String {
        let (ports, switch) = (self.web_ports(), Nginx::UNLESS_FAILING);
        format!("server {{ {ports} {switch} {lines} }}")
    }

    /// The config for these cases. `[tls.lab]` trusts `ca`, and `[tls.mutual]` also shows `client`.
    pub fn config(&self, cases: &[Case]) -> String {
        let [ca, client] = ["ca", "client"].map(|name| self.certificates.certificate(name));
        let key = self.certificates.key("client");
        let mut config = format!(
            "[dataplane]\n{}\n[tls.lab]\nca_file = {ca:?}\n\
             [tls.mutual]\nca_file = {ca:?}\ncert_file = {client:?}\nkey_file = {key:?}\n{}{}\n",
            self.dataplane_keys,
            tenant_config("blue", VNI),
            self.tenant_keys,
        );
        for (index, case) in cases.iter().enumerate() {
            config += &pool_config(&format!("p{index}"), "blue", &self.addresses(case.port));
            if case.transport == Transport::Udp {
                config += "protocol = 'udp'\n";
            }
            config += &format!("check = {{ {}, {} }}\n", case.keys, self.timing);
        }
        config
    }

    /// Starts evpulse, and waits until each case has its verdict.
    pub fn check(&mut self, cases: &[Case]) -> Result<()> {
        self.daemon.write_config(&self.config(cases))?;
        self.cases = cases.to_vec();
        self.daemon.start(&[])?;
        self.wait_as_at_first()
    }

    /// Waits until each case has its own verdict.
    pub fn wait_as_at_first(&self) -> Result<()> {
        self.wait(|case| case.verdict)
    }

    pub fn wait_all_down(&self, reason: &str, detail: &str) -> Result<()> {
        self.wait(|_| Verdict::Down(reason, detail))
    }

    pub fn wait_by_transport<'a>(&self, wanted: impl Fn(Transport) -> Verdict<'a>) -> Result<()> {
        self.wait(|case| wanted(case.transport))
    }

    /// The backends of the case with this index.
    pub fn statuses(&self, index: usize) -> Result<Vec<BackendStatus>> {
        let status = self.daemon.status()?;
        Ok(status.pool(&format!("p{index}"))?.backends.clone())
    }

    /// Waits until every backend of every case has been checked `count` more times.
    pub fn wait_checks(&self, count: u64) -> Result<()> {
        let before = self.daemon.status()?;
        let what = format!("{count} more checks");
        let all = self.daemon.wait_status(&what, |status| {
            let mut pairs = before.backends().zip(status.backends());
            Ok(pairs.all(|(before, now)| now.checks >= before.checks + count))
        });
        all.map(drop)
    }

    /// The two ends of each TCP connection of the backend's that is in any state but TIME-WAIT.
    pub fn open_connections(&self) -> Result<BTreeSet<String>> {
        let script = "ss -Htn state connected exclude time-wait | awk '{ print $4, $5 }'";
        let lines = self.backend().netns().run(script)?;
        Ok(lines.lines().map(String::from).collect())
    }

    /// Has `server` hang, end, and give way to one that closes each connection. Every case must go
    /// down for the right reason each time, and come up again.
    pub fn survive_outages(&self, server: &mut Server) -> Result<()> {
        server.pause(true)?;
        self.wait_by_transport(|transport| {
            let detail = match transport {
                Transport::Tcp => "connected, but no answer within 500 ms",
                Transport::Tls => "connected, but no TLS handshake within 500 ms",
                Transport::Udp => "",
            };
            Verdict::Down("timeout", detail)
        })?;
        server.pause(false)?;
        self.wait_as_at_first().context("after it hung")?;

        let refused = |transport| match transport {
            Transport::Udp => Verdict::Down("refused", "ICMP port unreachable"),
            _ => Verdict::Down("refused", ""),
        };
        // A kernel sends only one ICMP error a second, unless it is told otherwise.
        let no_limit = [("ipv4/icmp_ratemask", "0"), ("ipv6/icmp/ratelimit", "0")];
        self.backend().netns().sysctl(&no_limit)?;
        server.stop()?;
        self.wait_by_transport(refused)?;
        server.start()?;
        self.wait_as_at_first().context("after it had ended")?;

        server.stop()?;
        let mut ports: Vec<_> = self.cases.iter().map(|case| case.port).collect();
        ports.sort_unstable();
        ports.dedup();
        let close_at_once = |port| ScriptedServer::start(self.backend(), port, scripted::say(b""));
        let others: Vec<_> = ports
            .into_iter()
            .map(close_at_once)
            .collect::<Result<_>>()?;
        self.wait_by_transport(|transport| match transport {
            Transport::Tcp => {
                Verdict::Down("protocol", "the connection was closed before any answer")
            }
            Transport::Tls => {
                Verdict::Down("tls", "the connection was closed during the TLS handshake")
            }
            Transport::Udp => refused(transport),
        })?;
        drop(others);
        server.start()?;
        self.wait_as_at_first().context("after its ports' return")
    }

    fn wait<'a>(&self, wanted: impl Fn(&Case) -> Verdict<'a>) -> Result<()> {
        wait_for("every case to have its verdict", WAIT_TIMEOUT, || {
            let status = self.daemon.status()?;
            let mut wrong = String::new();
            for (index, case) in self.cases.iter().enumerate() {
                let wanted = wanted(case);
                for backend in &status.pool(&format!("p{index}"))?.backends {
                    let BackendStatus {
                        address,
                        state,
                        reason,
                        detail,
                        ..
                    } = backend;
                    if Verdict::of(backend) != Some(wanted) {
                        wrong += &format!(
                            "\n{address} over {:?} with {}\n  is {state}/{reason} {detail:?}, not {wanted:?}",
                            case.transport, case.keys
                        );
                    }
                }
            }
            ensure!(wrong.is_empty(), wrong);
            Ok(())
        })
    }
}

/// Waits until every backend of a pool has this verdict, and returns them.
pub fn wait_pool(daemon: &Daemon, pool: &str, wanted: Verdict<'_>) -> Result<Vec<BackendStatus>> {
    wait_for(&format!("{pool} to be {wanted:?}"), WAIT_TIMEOUT, || {
        let backends = daemon.status()?.pool(pool)?.backends.clone();
        let all_are = backends.iter().all(|it| Verdict::of(it) == Some(wanted));
        ensure!(all_are, "it has {backends:#?}");
        Ok(backends)
    })
}
