//! More readers than a listener has room for.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Daemon, Lab, Netns, WAIT_TIMEOUT, config, wait_for};
use evpulse_tests::FrozenThread;

use crate::{UNCHECKED, address, api};

const MIB: usize = 1 << 20;

trait Stream: Read + Write {}
impl<S: Read + Write> Stream for S {}

enum Listener<'a> {
    Unix(&'a Daemon),
    Tcp(&'a Netns, SocketAddr),
}

impl Listener<'_> {
    fn connect(&self) -> Result<Box<dyn Stream>> {
        match self {
            Self::Unix(daemon) => {
                let stream = UnixStream::connect(daemon.run_dir().join("api.sock"))?;
                stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
                Ok(Box::new(stream))
            }
            Self::Tcp(netns, address) => {
                let stream = netns.enter(|| Ok(TcpStream::connect(address)?))?;
                stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
                Ok(Box::new(stream))
            }
        }
    }

    fn say(&self, text: &str) -> Result<Box<dyn Stream>> {
        let mut stream = self.connect()?;
        stream.write_all(text.as_bytes())?;
        Ok(stream)
    }

    fn begin(&self, target: &str) -> Result<Box<dyn Stream>> {
        self.say(&format!("GET {target} HTTP/1.1\r\n\r\n"))
    }

    /// A reader that has had the head of its answer, and takes no more.
    fn stall(&self, target: &str) -> Result<api::Answer<Box<dyn Stream>>> {
        wait_for(target, WAIT_TIMEOUT, || {
            let answer = api::send(self.connect()?, &format!("GET {target}"), "")?;
            ensure!(answer.code == 200, "{}", answer.text()?);
            Ok(answer)
        })
    }

    fn get(&self, target: &str) -> Result<String> {
        let answer = api::send(self.connect()?, &format!("GET {target}"), "")?;
        ensure!(answer.code == 200, "{target}: {}", answer.text()?);
        answer.text()
    }
}

fn start(lab: &Lab, backends: u16, listen: SocketAddr) -> Result<Daemon> {
    let backends: Vec<_> = (1..=backends).map(|port| address(11, port)).collect();
    // It is in every series, so few backends make a large scrape.
    let pool = config(&"p".repeat(60), &backends) + UNCHECKED;
    (lab.host(1)).start_daemon(&format!("{pool}[http]\nlisten = \"{listen}\"\n"))
}

fn resident_bytes(daemon: &Daemon) -> Result<usize> {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid()?))?;
    let line = status.lines().find_map(|it| it.strip_prefix("RssAnon:"));
    let kibibytes = line.context("no RssAnon")?.replace("kB", "");
    Ok(kibibytes.trim().parse::<usize>()? << 10)
}

#[test]
fn a_health_check_is_answered_beside_more_waiting_requests_than_fit() -> Result<()> {
    for listen in ["127.0.0.1:9750", "[::1]:9750"] {
        let lab = Lab::simulated()?;
        let daemon = &start(&lab, 1, listen.parse()?)?;
        let tcp = Listener::Tcp(lab.host(1).netns(), listen.parse()?);
        // No timeout ends these requests while the test lasts.
        let _editor = FrozenThread::new(daemon, "editor")?;
        for listener in [tcp, Listener::Unix(daemon)] {
            let mut crowd = Vec::new();
            for _ in 0..280 {
                crowd.extend([listener.begin("/v1/pools")?, listener.say("")?]);
            }
            listener.get("/healthz")?;
            let refusal = listener.get("/v1/pools").unwrap_err().to_string();
            assert!(refusal.contains("try again"), "{refusal}");
            drop(crowd);
            listener.stall("/metrics")?;
        }
    }
    Ok(())
}

#[test]
fn stalled_readers_take_little_memory_and_no_service_from_others() -> Result<()> {
    const BACKENDS: u16 = 20_000;
    let (lab, listen) = (Lab::simulated()?, "[::1]:9750".parse()?);
    let daemon = &start(&lab, BACKENDS, listen)?;
    let scrape = "/metrics?detail=backend";
    let tcp = Listener::Tcp(lab.host(1).netns(), listen);
    let is_whole =
        |text: String| text.matches("evpulse_backend_up{").count() == usize::from(BACKENDS);
    assert!(is_whole(tcp.get(scrape)?));
    let before = resident_bytes(daemon)?;

    for listener in [tcp, Listener::Unix(daemon)] {
        // These come at once, and the next one after another, so that they share nothing.
        let crowd = (0..100).map(|_| listener.begin(scrape));
        let _crowd = crowd.collect::<Result<Vec<_>>>()?;
        assert!(is_whole(listener.get(scrape)?));
        let targets = [
            [scrape; 6].as_slice(),
            &["/v1/status"; 4],
            &["/v1/events"; 4],
        ]
        .concat();
        let stalled = targets.iter().map(|target| listener.stall(target));
        let mut stalled = stalled.collect::<Result<Vec<_>>>()?;

        listener.get("/healthz")?;
        assert!(is_whole(listener.get(scrape)?));
        let grown = resident_bytes(daemon)?.saturating_sub(before);
        println!("{} MiB more", grown / MIB);
        assert!(grown < 128 * MIB, "{} MiB more", grown / MIB);
        assert!(!stalled.remove(0).text().is_ok_and(is_whole));
    }
    Ok(())
}
