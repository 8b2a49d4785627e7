//! Plain requests to Neutron and Octavia, for where the client would only cost seconds.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::netns::Netns;
use crate::process::{self, Process};
use crate::wait::{WAIT_TIMEOUT, wait_for};

pub struct Api<'a> {
    netns: &'a Netns,
    root: String,
    token: &'a str,
}

impl<'a> Api<'a> {
    pub(super) fn new(netns: &'a Netns, root: String, token: &'a str) -> Self {
        Self { netns, root, token }
    }

    /// The status and the body of the answer. A `body` of null sends none.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<(u16, Value)> {
        let mut curl = self.netns.command("curl");
        curl.args(["--silent", "--show-error", "--noproxy", "*", "-X", method]);
        curl.args(["--max-time", &WAIT_TIMEOUT.as_secs().to_string()]);
        curl.args(["--write-out", "\n%{http_code}"]);
        curl.args(["--header", &format!("X-Auth-Token: {}", self.token)]);
        if !body.is_null() {
            curl.args(["--json", &body.to_string()]);
        }
        let output = process::run(curl.arg(format!("{}/{path}", self.root)), "")?;
        let (body, status) = output.rsplit_once('\n').context("curl gave no status")?;
        let body = serde_json::from_str(body).unwrap_or_else(|_| body.into());
        Ok((status.parse()?, body))
    }

    /// The same, where any status but 2xx is an error.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let (status, answer) = self.request(method, path, body)?;
        ensure!(status / 100 == 2, "{method} {path}: {status} {answer}");
        Ok(answer)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.call("GET", path, &Value::Null)
    }

    /// The id of the object called `name` in a collection, such as `networks`.
    pub fn id(&self, collection: &str, name: &str) -> Result<String> {
        let found = self.get(&format!("{collection}?name={name}"))?;
        let key = collection.rsplit('/').next().unwrap_or_default();
        let id = found[key][0]["id"].as_str().map(str::to_owned);
        id.with_context(|| format!("{name} is not among the {collection}"))
    }

    /// Waits until `server` answers, or has ended.
    pub(super) fn wait_ready(&self, server: &mut Process, path: &str) -> Result<()> {
        let what = format!("{} to answer", self.root);
        let exit = wait_for(&what, 2 * WAIT_TIMEOUT, || match server.exit_status()? {
            None => self.get(path).map(|_| None),
            exit => Ok(exit),
        })?;
        ensure!(exit.is_none(), "{} has ended: {}", self.root, server.log());
        Ok(())
    }
}
