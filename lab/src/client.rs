//! Clients, which ask backends for their names.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write, read_to_string};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::backend::Backend;
use crate::host::Host;
use crate::netns::Netns;
use crate::plan::{self, Family};
use crate::routed::Subnet;

/// Below the kernel's ephemeral ports.
const UDP_FLOW_PORTS: Range<u16> = 10_000..32_768;

/// Long enough for a loaded machine, and for a lost SYN to be sent again.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A namespace whose default routes lead through one host: outside all tenants, or in a subnet.
#[derive(Clone, Debug)]
pub struct Client {
    netns: Netns,
    host_port: String,
    /// For IPv4, then for IPv6.
    link_ips: [[IpAddr; 2]; 2],
}

impl Client {
    pub(crate) fn connect(netns: Netns, number: u16, host: &Host) -> Result<Self> {
        let port = netns.role();
        host.netns().ip(&format!(
            "link add {port} up type veth peer name eth0 netns {}",
            netns.name()
        ))?;
        host.router().wait_interface(port)?;
        let mut near = String::new();
        let mut far = "link set eth0 up\n".to_owned();
        for family in Family::BOTH {
            let [gateway, own] = plan::client_ips(family, number);
            near += &plan::add_link_address(gateway, port);
            far += &plan::add_link_address(own, "eth0");
            far += &format!("route add default via {gateway}\n");
        }
        host.netns().ip(&near)?;
        netns.ip(&far)?;
        Ok(Self {
            host_port: port.to_owned(),
            link_ips: Family::BOTH.map(|family| plan::client_ips(family, number)),
            netns,
        })
    }

    pub(crate) fn in_subnet(station: &Backend, subnet: &Subnet) -> Self {
        Self {
            netns: station.netns().clone(),
            host_port: station.host_port(),
            link_ips: Family::BOTH.map(|family| [subnet.gateway(family), station.ip(family)]),
        }
    }

    /// A station in a bridged tenant, which has no gateway.
    pub(crate) fn in_tenant(station: &Backend) -> Self {
        let host = station.host().number();
        Self {
            netns: station.netns().clone(),
            host_port: station.host_port(),
            link_ips: Family::BOTH.map(|family| [plan::svi_ip(family, host), station.ip(family)]),
        }
    }

    pub fn netns(&self) -> &Netns {
        &self.netns
    }

    /// The host's address and its own, on the link between them.
    pub fn link_ips(&self, family: Family) -> [IpAddr; 2] {
        self.link_ips[usize::from(family == Family::V6)]
    }

    /// The host's interface on which this client's packets arrive.
    pub fn host_port(&self) -> &str {
        &self.host_port
    }

    /// Opens a connection that lasts.
    pub fn open(&self, to: SocketAddr) -> Result<Connection> {
        Connection::open(&self.netns, to, REQUEST_TIMEOUT)
    }

    /// Makes one request on a fresh connection, and returns the name of the backend that answered.
    pub fn request(&self, to: SocketAddr) -> Result<String> {
        self.netns.request(to)
    }

    /// Makes `count` requests on fresh connections, and counts the answers by backend. One
    /// failed request fails them all.
    pub fn requests(&self, to: SocketAddr, count: usize) -> Result<BTreeMap<String, usize>> {
        self.count_answers(count, || {
            Connection::open_here(to, REQUEST_TIMEOUT)?.request()
        })
    }

    /// The same for web servers. An answer is the body, or with any status but 200, such as `HTTP 503`.
    pub fn http_requests(&self, to: SocketAddr, count: usize) -> Result<BTreeMap<String, usize>> {
        self.count_answers(count, || Connection::open_here(to, REQUEST_TIMEOUT)?.get())
    }

    fn count_answers(
        &self,
        count: usize,
        request: impl Fn() -> Result<String> + Sync,
    ) -> Result<BTreeMap<String, usize>> {
        self.netns.enter(|| {
            let mut answers = BTreeMap::new();
            for number in 1..=count {
                let answer = request()
                    .with_context(|| format!("request {number} of {count}, after {answers:?}"))?;
                *answers.entry(answer).or_default() += 1;
            }
            Ok(answers)
        })
    }
}

impl Netns {
    /// As [`Client::request`], from any namespace.
    pub fn request(&self, to: SocketAddr) -> Result<String> {
        Connection::open(self, to, REQUEST_TIMEOUT)?.request()
    }

    /// One of [`Client::http_requests`], from any namespace.
    pub fn http_request(&self, to: SocketAddr) -> Result<String> {
        Connection::open(self, to, REQUEST_TIMEOUT)?.get()
    }

    /// Opens a UDP flow to `to`. Flows take their ports in turn: a random one may be that of a closed
    /// flow, whose conntrack entry would lead the new one to the same backend.
    pub fn udp_flow(&self, to: SocketAddr, read_timeout: Duration) -> Result<UdpSocket> {
        static FLOWS: AtomicUsize = AtomicUsize::new(0);
        let turn = FLOWS.fetch_add(1, Ordering::Relaxed) % UDP_FLOW_PORTS.len();
        let port = UDP_FLOW_PORTS.start + u16::try_from(turn)?;
        let socket = self.enter(|| Ok(UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))?))?;
        socket.set_read_timeout(Some(read_timeout))?;
        socket.connect(to)?;
        Ok(socket)
    }
}

/// An established connection to a backend. Errors can be downcast to [`std::io::Error`].
pub struct Connection(BufReader<TcpStream>);

impl Connection {
    /// Connects from `netns`. `timeout` holds for connecting and for each request.
    pub fn open(netns: &Netns, to: SocketAddr, timeout: Duration) -> Result<Self> {
        netns.enter(|| Self::open_here(to, timeout))
    }

    fn open_here(to: SocketAddr, timeout: Duration) -> Result<Self> {
        let stream = TcpStream::connect_timeout(&to, timeout)
            .with_context(|| format!("cannot connect to {to}"))?;
        stream.set_read_timeout(Some(timeout))?;
        Ok(Self(BufReader::new(stream)))
    }

    fn get(mut self) -> Result<String> {
        self.0.get_mut().write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let answer = read_to_string(self.0).context("no answer came")?;
        let status = answer.split(' ').nth(1);
        match status.zip(answer.split_once("\r\n\r\n")) {
            Some(("200", (_, body))) => Ok(body.to_owned()),
            Some((status, _)) => Ok(format!("HTTP {status}")),
            None => bail!("the answer is not HTTP: {answer:?}"),
        }
    }

    /// Sends a request, and returns the name of the backend that answered.
    pub fn request(&mut self) -> Result<String> {
        self.0
            .get_mut()
            .write_all(b"who\n")
            .context("cannot send a request")?;
        let mut answer = String::new();
        self.0.read_line(&mut answer).context("no answer came")?;
        ensure!(
            answer.pop() == Some('\n'),
            "the connection was closed without an answer"
        );
        Ok(answer)
    }
}
