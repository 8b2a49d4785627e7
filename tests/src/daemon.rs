//! Configs for the tenant `blue`, and questions to a running daemon.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{
    Backend, Daemon, Family, VNI, WAIT_TIMEOUT, pool_config, tenant_config, wait_for, wait_until,
};

/// A check with quick verdicts. Its results last for [`QUICK_MAX_AGE`], so one that is not renewed
/// expires during a test.
pub const QUICK: &str = r#"{ interval = "100ms", fall = 5, max_age = "5s" }"#;
/// This is also evpulse's default, and is longer than the stalls of a loaded machine.
pub const QUICK_MAX_AGE: Duration = Duration::from_secs(5);

/// The tenant keys that choose each send mode.
pub const SEND_MODES: [&str; 2] = [r#"send = "port""#, r#"send = "direct""#];

/// The tenant `blue` with further `keys`, and the pool `web` with this `check`.
pub fn config_with(keys: &str, backends: &[SocketAddr], check: &str) -> String {
    let (tenant, pool) = (
        tenant_config("blue", VNI),
        pool_config("web", "blue", backends),
    );
    format!("{tenant}{keys}\n{pool}check = {check}\n")
}

/// A port of each backend, in both families.
pub fn addresses(backends: &[&Backend], port: u16) -> Vec<SocketAddr> {
    let both = |backend: &&Backend| Family::BOTH.map(|family| backend.address(family, port));
    backends.iter().flat_map(both).collect()
}

pub trait DaemonExt {
    /// The number at a JSON pointer into the status, such as `/replies/xdp`.
    fn count(&self, pointer: &str) -> Result<u64>;

    /// Waits until that number has grown.
    fn wait_growth(&self, pointer: &str) -> Result<()>;

    /// Waits until every backend has had at least `count` more checks.
    fn wait_more_checks(&self, count: u64) -> Result<()>;

    /// The value of a metric, which is named with its labels.
    fn metric(&self, series: &str) -> Result<f64>;

    /// Waits until all of `backends` have this state and reason at once.
    fn wait_backends(&self, backends: &[SocketAddr], state: &str, reason: &str) -> Result<()>;

    /// Waits until the first tenant's source has this `state`, and a problem that names `cause`.
    fn wait_source(&self, state: &str, cause: &str) -> Result<()>;

    /// Waits until replies come in through native XDP.
    fn wait_main_path(&self) -> Result<()>;

    /// Fails unless all of `backends` are up, and have been ever since their first verdict.
    fn ensure_always_up(&self, backends: &[SocketAddr]) -> Result<()>;
}

impl DaemonExt for Daemon {
    fn count(&self, pointer: &str) -> Result<u64> {
        let status = self.status_json()?;
        let count = status.pointer(pointer).and_then(|value| value.as_u64());
        count.with_context(|| format!("there is no count at {pointer} in {status:#}"))
    }

    fn wait_growth(&self, pointer: &str) -> Result<()> {
        let before = self.count(pointer)?;
        let what = format!("{pointer} to grow beyond {before}");
        wait_until(&what, WAIT_TIMEOUT, || Ok(self.count(pointer)? > before))
    }

    fn wait_more_checks(&self, count: u64) -> Result<()> {
        let most = self.status()?.backends().map(|it| it.checks).max();
        let wanted = most.unwrap_or(0) + count;
        let waited = self.wait_status("more checks", |status| {
            Ok(status.backends().all(|it| it.checks > wanted))
        });
        waited.map(drop)
    }

    fn metric(&self, series: &str) -> Result<f64> {
        let text = self.get("/metrics?detail=pool", WAIT_TIMEOUT)?;
        let value = |line: &str| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok();
        let value = text.lines().find_map(value);
        value.with_context(|| format!("there is no {series} in {text}"))
    }

    fn wait_backends(&self, backends: &[SocketAddr], state: &str, reason: &str) -> Result<()> {
        wait_for(&format!("{state}/{reason}"), WAIT_TIMEOUT, || {
            let status = self.status()?;
            backends.iter().try_for_each(|&address| {
                let backend = status.backend(address)?;
                ensure!(
                    backend.state == state && backend.reason == reason,
                    "there is {backend:#?}"
                );
                Ok(())
            })
        })
    }

    fn wait_source(&self, state: &str, cause: &str) -> Result<()> {
        wait_for(&format!("a source {state} {cause}"), WAIT_TIMEOUT, || {
            let tenant = &self.status_json()?["tenants"][0];
            let problem = tenant["problem"].as_str().unwrap_or_default();
            ensure!(
                tenant["source"] == state && problem.contains(cause),
                "the tenant is {tenant:#}"
            );
            Ok(())
        })
    }

    fn wait_main_path(&self) -> Result<()> {
        self.wait_growth("/replies/xdp")?;
        let tenant = &self.status_json()?["tenants"][0];
        ensure!(tenant["receive"] == "xdp-native", "it is {tenant:#}");
        Ok(())
    }

    fn ensure_always_up(&self, backends: &[SocketAddr]) -> Result<()> {
        let status = self.status()?;
        backends.iter().try_for_each(|&address| {
            let backend = status.backend(address)?;
            ensure!(
                backend.state == "up" && backend.transitions == 1,
                "it has not stayed up: {backend:#?}"
            );
            Ok(())
        })
    }
}
