//! `evpulse probe`.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::thread;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use evpulse_engine::{CheckType, Mac, Reason, Vni};
use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use super::client::Client;
use super::dirs::Dirs;
use super::output::Reported;
use super::output::counted;
use super::output::print;
use super::output::print_more;
use super::status::{detail_suffix, state_style};
use crate::message::Request;
use crate::schema::ProbeLine;
use crate::schema::{ProbeQuery, round_trip};
use crate::{cleanup, service};
use evpulse_config::Document;
use evpulse_config::Draft;
use evpulse_config::parse_duration;
use evpulse_config::parse_endpoint;

/// An ICMP check uses its backend's port only to identify its echoes.
const ECHO_PORT: u16 = 7;

/// Ping a port or a host from inside a tenant's network
///
/// The running daemon sends the probes from the tenant's source. Given a source, it needs no daemon
/// and no config: it advertises that source from a monitor port, and removes both afterwards.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse probe --vni 10100 198.18.0.11:80
  evpulse probe --vni 10100 --count 1 '[2001:db8:100::12]:443' && echo open
  evpulse probe --vni 10100 --udp 198.18.0.11:53
  evpulse probe --vni 10100 --icmp 198.18.0.11
  evpulse probe --vni 10100 --source-mac 02:65:76:00:00:09 --source-ip 198.18.0.249 198.18.0.11:80

Exit status: 0 if any probe was accepted, 1 if not, 2 for bad usage.")]
pub struct Args {
    #[arg(value_name = "ADDRESS:PORT", value_parser = parse_endpoint)]
    #[arg(required_unless_present = "icmp")]
    backend: Option<SocketAddr>,
    /// Send datagrams: a port accepts those that it does not refuse, if its host answers an echo
    #[arg(long)]
    udp: bool,
    /// Send echo requests to this address
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["backend", "udp"])]
    icmp: Option<IpAddr>,
    /// The tenant's VNI
    #[arg(long, value_name = "N", value_parser = parse_vni)]
    vni: Vni,
    /// How many probes to send
    #[arg(short, long, value_name = "N", default_value = "3")]
    count: NonZeroU32,
    /// The time between probes, from 500ms to 60s
    #[arg(short, long, value_name = "TIME", default_value = "1s")]
    #[arg(value_parser = parse_duration)]
    interval: Duration,
    /// The wait for a reply [default: 1s, or the interval if shorter]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Probe with no daemon, from this MAC, which nothing else in the tenant may have
    #[arg(long, value_name = "MAC", requires = "source_ip")]
    source_mac: Option<Mac>,
    /// The address that goes with --source-mac
    #[arg(long, value_name = "ADDRESS", requires = "source_mac")]
    source_ip: Option<IpAddr>,
    /// Print each result as a line of JSON
    #[arg(long)]
    json: bool,
}

fn parse_vni(text: &str) -> anyhow::Result<Vni> {
    Ok(Vni::new(text.trim().parse()?)?)
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let millis = |time: Duration| u64::try_from(time.as_millis()).unwrap_or(u64::MAX);
        let (kind, backend) = match (self.icmp, self.backend) {
            (Some(ip), _) => {
                let backend = parse_endpoint(&SocketAddr::new(ip, ECHO_PORT).to_string());
                (CheckType::Icmp, backend.map_err(anyhow::Error::msg)?)
            }
            (None, Some(backend)) if self.udp => (CheckType::Udp, backend),
            (None, Some(backend)) => (CheckType::Tcp, backend),
            (None, None) => bail!("give ADDRESS:PORT, or --icmp ADDRESS"),
        };
        let query = ProbeQuery {
            vni: self.vni,
            backend,
            // A daemon that knows only TCP refuses the parameter.
            kind: Some(kind).filter(|&kind| kind != CheckType::Tcp),
            count: Some(self.count),
            interval_ms: Some(millis(self.interval)),
            timeout_ms: self.timeout.map(millis),
        };
        match self.source_mac.zip(self.source_ip) {
            Some(source) => self.alone(source, query, dirs),
            None => {
                let client = Client::new(&dirs.run_dir);
                self.report(client.stream("POST", "/v1/probe", &query)?)
            }
        }
    }

    /// Runs a control loop of its own for as long as the probes last.
    fn alone(&self, source: (Mac, IpAddr), query: ProbeQuery, dirs: &Dirs) -> anyhow::Result<()> {
        let config = json!({
            "dataplane": { "xdp_mode": "off" },
            "tenant": { "name": "probe", "vni": self.vni, "source_mac": source.0, "source_ips": source.1 },
        });
        let document = Document::new("the command line", config.to_string().into())?;
        let config = Draft::config_of(&document)?;
        let run_dir = cleanup::probe_dir(&dirs.run_dir, self.vni);
        let (requests, inbox) = mpsc::channel(1);
        thread::scope(|scope| {
            let control = scope.spawn(|| service::run_alone(&run_dir, config, inbox));
            let (reply, replied) = oneshot::channel();
            let _ = requests.blocking_send(Request::Probe(query, reply));
            let outcome = match replied.blocking_recv() {
                Ok(Ok(mut lines)) => {
                    self.report(std::iter::from_fn(|| lines.blocking_recv()).map(Ok))
                }
                Ok(Err(failure)) => Err(failure.into()),
                Err(_) => Err(anyhow!("interrupted")),
            };
            drop(requests);
            let ended = control.join().map_err(|_| anyhow!("the probe failed"))?;
            ended.and(outcome)
        })
    }

    fn report(
        &self,
        mut lines: impl Iterator<Item = anyhow::Result<ProbeLine>>,
    ) -> anyhow::Result<()> {
        let (mut results, mut accepted) = (0, 0);
        while results < self.count.get() as usize {
            let line = lines.next().transpose()?.unwrap_or_else(|| {
                let cause = format!("cut short after {results} of {} probes", self.count);
                ProbeLine::Failed { cause }
            });
            let wanted = print_more(self.json, &line, |out| self.write(out, &line))?;
            match line {
                ProbeLine::Result { reason, .. } => accepted += usize::from(reason == Reason::Ok),
                ProbeLine::Failed { cause } if accepted == 0 => bail!(Reported(cause)),
                ProbeLine::Failed { cause } => {
                    let _ = writeln!(io::stderr(), "stopped early: {cause}");
                    break;
                }
            }
            results += 1;
            if !wanted {
                break;
            }
        }
        let probes = counted(results, "probe");
        let target = (self.backend.map(|it| it.to_string())).or(self.icmp.map(|it| it.to_string()));
        let target = target.unwrap_or_default();
        let none = format!("{target} accepted none of {probes}");
        ensure!(accepted > 0, Reported(none));
        match self.json {
            true => Ok(()),
            false => print(|out| writeln!(out, "{target} accepted {accepted} of {probes}")),
        }
    }

    fn write(&self, out: &mut dyn Write, line: &ProbeLine) -> io::Result<()> {
        let ProbeLine::Result {
            sequence,
            reason,
            detail,
            rtt_us,
            steps_us,
            certificate,
            mac,
            vteps,
            rejected,
        } = line
        else {
            return Ok(());
        };
        let style = state_style(reason.state());
        let detail = detail_suffix(None, detail.as_deref());
        write!(out, "{sequence}: {style}{reason}{style:#}{detail}")?;
        match (steps_us, rtt_us) {
            (Some(steps), _) => write!(out, ", {steps}")?,
            (None, Some(rtt)) => write!(out, " in {}", round_trip((*rtt).into()))?,
            (None, None) => {}
        }
        let vteps: Vec<_> = vteps.iter().map(IpAddr::to_string).collect();
        match (mac, vteps.join(",").as_str()) {
            (Some(mac), "") => write!(out, ", {mac} on this host")?,
            (Some(mac), vteps) => write!(out, ", {mac} behind {vteps}")?,
            (None, _) => {}
        }
        (certificate.iter()).try_for_each(|it| write!(out, "; certificate {it}"))?;
        (rejected.iter()).try_for_each(|cause| write!(out, "; {cause}"))?;
        writeln!(out)
    }
}
