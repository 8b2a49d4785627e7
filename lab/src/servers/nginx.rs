//! nginx as a single process, with an access log that tests can read.

use std::fs;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{CONFIG_FILE, PID_FILE, Server};
use crate::certificates::Certificates;
use crate::netns::Netns;

const ACCESS_LOG: &str = "requests.json";

/// The fields of [`Request`].
const LOG_FORMAT: &str = r#"'{"seconds":$msec,"port":$server_port,"client":"$remote_addr",'
    '"connection":$connection,"method":"$request_method","uri":"$request_uri",'
    '"protocol":"$server_protocol","host":"$http_host","user_agent":"$http_user_agent",'
    '"length":$request_length,"status":"$status","tls":"$ssl_protocol",'
    '"server_name":"$ssl_server_name","session":"$ssl_session_reused",'
    '"client_certificate":"$ssl_client_s_dn","proxied_client":"$proxy_protocol_addr"}'"#;

/// A line of the access log. What does not apply is empty.
#[derive(Clone, Debug, Deserialize)]
pub struct Request {
    seconds: f64,
    pub port: u16,
    pub client: String,
    /// The serial number of its connection.
    pub connection: u64,
    pub method: String,
    pub uri: String,
    /// `HTTP/1.0`, `HTTP/1.1` or `HTTP/2.0`.
    pub protocol: String,
    pub host: String,
    pub user_agent: String,
    /// Its bytes, headers included.
    pub length: u64,
    pub status: String,
    /// `TLSv1.2` or `TLSv1.3`.
    pub tls: String,
    /// The name that SNI gave.
    pub server_name: String,
    session: String,
    /// The subject, such as `CN=client`.
    pub client_certificate: String,
    /// The client's address in the header of the PROXY protocol.
    pub proxied_client: String,
}

impl Request {
    /// When it was answered.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs_f64(self.seconds)
    }

    /// Whether its connection resumed a TLS session.
    pub fn resumed(&self) -> bool {
        self.session == "r"
    }
}

pub struct Nginx {
    pub server: Server,
}

impl Nginx {
    /// Starts it with `http` as the inside of its `http` block. `$document_root` is its folder.
    pub fn start(netns: &Netns, http: &str) -> Result<Self> {
        let mut server = Server::new(netns, "nginx")?;
        let (dir, file) = (server.path(""), server.path(CONFIG_FILE));
        server.command_line = ["nginx", "-p", &dir, "-c", &file].map(String::from).into();
        server.preamble = format!(
            "daemon off;\nmaster_process off;\npid {PID_FILE};\nerror_log stderr info;\n\
             events {{ worker_connections 4096; }}\n"
        );
        let mut nginx = Self { server };
        nginx.restart_with(http)?;
        Ok(nginx)
    }

    /// The `listen` lines for a port in both families, with options such as `ssl http2`.
    pub fn listen(port: u16, options: &str) -> String {
        format!("listen {port} {options}; listen [::]:{port} {options};")
    }

    /// The lines that have a `server` present the certificate `name`.
    pub fn present(certificates: &Certificates, name: &str) -> String {
        let (certificate, key) = (certificates.certificate(name), certificates.key(name));
        format!("ssl_certificate {certificate:?}; ssl_certificate_key {key:?};")
    }

    /// The line that has a `server` or `location` answer 503 while [`set_failing`](Self::set_failing) is on.
    pub const UNLESS_FAILING: &str = "if (-f $document_root/failing) { return 503; }";

    /// Stops it, and starts it with another `http` block. It forgets its TLS sessions.
    pub fn restart_with(&mut self, http: &str) -> Result<()> {
        let temporary = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"];
        let temporary = temporary.map(|module| format!("{module}_temp_path temporary;\n"));
        let (temporary, dir) = (temporary.concat(), self.server.dir());
        self.server.restart_with(&format!(
            "http {{\n{temporary}root {dir:?};\nssl_protocols TLSv1.2 TLSv1.3;\n\
             log_format json escape=json {LOG_FORMAT};\naccess_log {ACCESS_LOG} json;\n{http}\n}}\n"
        ))
    }

    /// Switches [`UNLESS_FAILING`](Self::UNLESS_FAILING), and leaves every connection as it is.
    pub fn set_failing(&self, on: bool) -> Result<()> {
        let flag = self.server.dir().join("failing");
        match on {
            true => fs::write(flag, ""),
            false => fs::remove_file(flag),
        }
        .context("cannot switch nginx's answer")
    }

    /// The requests that it has answered, over all its starts.
    pub fn requests(&self) -> Result<Vec<Request>> {
        let log = fs::read_to_string(self.server.dir().join(ACCESS_LOG))?;
        // The last line may be half written.
        let lines = log.split_inclusive('\n').filter(|it| it.ends_with('\n'));
        let parse =
            |line| serde_json::from_str(line).with_context(|| format!("nginx logged {line}"));
        lines.map(parse).collect()
    }

    /// Its error log at the level `info`, without the notices of its own starts and stops.
    pub fn complaints(&self) -> Vec<String> {
        let log = self.server.log();
        let is_complaint =
            |line: &&str| !line.contains("[notice]") && !line.contains("epoll_wait() failed (4:");
        log.lines().filter(is_complaint).map(String::from).collect()
    }
}
