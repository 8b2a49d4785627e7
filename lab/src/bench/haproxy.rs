//! HAProxy as a checker: checks from the host's address in the tenant, timed as evpulse's.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread::sleep;

use anyhow::{Context, Result};

use super::checker::{Answer, CheckType, Checker, HOST_NAME, Job, POOL_SIZE};
use super::{Bench, CHECKER};
use crate::{Process, Signal, WAIT_TIMEOUT, wait_for, wait_until};

pub struct HaproxyChecker {
    process: Process,
    socket: PathBuf,
    /// The connections that the host had opened before HAProxy started.
    opened_before: u64,
}

impl HaproxyChecker {
    pub fn start(bench: &Bench, job: &Job) -> Result<Self> {
        let netns = bench.lab.host(CHECKER).netns();
        let (file, socket) = (netns.path("haproxy.cfg"), netns.path("haproxy.sock"));
        let interval = job.interval.as_millis();
        let (timeout, request, tls) = match job.check {
            CheckType::Tcp => (500, String::new(), String::new()),
            CheckType::Http => (2000, http_check(), String::new()),
            CheckType::Https => {
                let tls = format!("check-ssl check-sni {HOST_NAME} verify none");
                (2000, http_check(), tls)
            }
        };
        let (timeout, retry) = (interval.min(timeout), interval.min(200));
        let mut config = format!(
            "global\n nbthread 1\n maxconn 16\n stats socket {} level admin\n\
             defaults\n mode tcp\n timeout client 1m\n timeout server 1m\n \
             timeout connect {timeout}\n timeout check {timeout}\n {request}\
             default-server check inter {interval} fastinter {retry} rise 2 fall 3 {tls}\n\
             frontend unused\n bind {}\n",
            socket.display(),
            netns.path("haproxy-unused.sock").display(),
        );
        for (index, target) in job.targets.iter().enumerate() {
            if index % POOL_SIZE == 0 {
                config += &format!("backend p{}\n", index / POOL_SIZE);
            }
            config += &format!(" server s{index} {target}\n");
        }
        fs::write(&file, config)?;

        let opened_before = netns.enter(|| opened("thread-self"))?;
        let mut command = netns.command("haproxy");
        command.args(["-db", "-f"]).arg(file);
        // A machine's openssl.cnf may prefer a key exchange that is far slower than X25519, which
        // is the default of both OpenSSL and evpulse.
        command.env("OPENSSL_CONF", "/dev/null");
        let haproxy = Self {
            process: (bench.cores).pinned(|| netns.spawn("haproxy", &mut command))?,
            socket,
            opened_before,
        };
        wait_for("HAProxy to answer", WAIT_TIMEOUT, || {
            haproxy.ask("show info")
        })
        .with_context(|| haproxy.process.log())?;
        Ok(haproxy)
    }

    fn ask(&self, command: &str) -> Result<String> {
        let mut socket = UnixStream::connect(&self.socket)?;
        socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
        socket.write_all(format!("{command}\n").as_bytes())?;
        let mut answer = String::new();
        socket.read_to_string(&mut answer)?;
        Ok(answer)
    }
}

impl Checker for HaproxyChecker {
    fn pid(&self) -> Result<u32> {
        Ok(self.process.pid())
    }

    /// HAProxy keeps no count of its checks, but each is a connection that its host opens.
    fn checks(&self) -> Result<u64> {
        Ok(opened(&self.process.pid().to_string())? - self.opened_before)
    }

    /// Its first round of full handshakes can take longer than their timeout, which is not what is measured.
    fn warmed_up(&mut self, job: &Job) -> Result<()> {
        if job.check == CheckType::Https {
            wait_until(
                "HAProxy to recover from its start",
                2 * WAIT_TIMEOUT,
                || {
                    self.ask("clear counters all")?;
                    sleep(3 * job.interval);
                    Ok(self.false_results(job)? == 0)
                },
            )?;
        }
        Ok(())
    }

    fn false_results(&self, job: &Job) -> Result<u64> {
        let servers = self.ask("show stat -1 4 -1")?;
        let mut rows = servers.trim().lines().map(|line| line.split(','));
        let header = rows.next().context("HAProxy gave no statistics")?;
        let expected = match job.answer {
            Answer::Accept if job.check != CheckType::Tcp => "L7OK",
            Answer::Accept => "L4OK",
            Answer::Refuse => "L4CON",
            Answer::Ignore => "L4TOUT",
        };
        let mut false_results = 0;
        for row in rows {
            let column = |name| {
                let cell = header.clone().zip(row.clone()).find(|cell| cell.0 == name);
                anyhow::Ok(cell.with_context(|| format!("HAProxy gave no {name}"))?.1)
            };
            let failures = match job.answer {
                Answer::Accept => column("chkfail")?.parse()?,
                _ => 0,
            };
            false_results += u64::from(!column("check_status")?.ends_with(expected)).max(failures);
        }
        Ok(false_results)
    }

    fn stop(&mut self) -> Result<()> {
        self.process.end(Signal::TERM).map(drop)
    }
}

/// The lines that have HAProxy send evpulse's request. It adds `Connection: close` by itself.
fn http_check() -> String {
    let agent = concat!("evpulse/", env!("CARGO_PKG_VERSION"));
    format!(
        "option httpchk\n http-check send meth GET uri / ver HTTP/1.1 \
         hdr Host {HOST_NAME} hdr User-Agent {agent} hdr Accept */*\n "
    )
}

/// How many TCP connections have been opened in a process's network namespace.
fn opened(process: &str) -> Result<u64> {
    let snmp = fs::read_to_string(format!("/proc/{process}/net/snmp"))?;
    let mut tcp = snmp.lines().filter_map(|line| line.strip_prefix("Tcp: "));
    let [names, values] = [(); 2].map(|()| tcp.next().unwrap_or_default().split(' '));
    let count = names.zip(values).find(|cell| cell.0 == "ActiveOpens");
    Ok(count.context("the kernel has no ActiveOpens")?.1.parse()?)
}
