//! The cloud's programs and their files, which are all in one folder of the lab.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use super::Api;
use crate::claim::LABS_DIR;
use crate::netns::Netns;
use crate::ovn::Central;
use crate::process::{self, Process};

const KEYSTONE_PORT: u16 = 5000;
const NEUTRON_PORT: u16 = 9696;
const OCTAVIA_PORT: u16 = 9876;
const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Serves the application of the module `$WSGI_MODULE` on `$PORT`. Its own arguments stay empty,
/// since the services read them.
const WSGI_SERVER: &str = r#"
import importlib, os, socketserver, wsgiref.simple_server as wsgi
class Server(socketserver.ThreadingMixIn, wsgi.WSGIServer): pass
application = importlib.import_module(os.environ["WSGI_MODULE"]).application
wsgi.make_server("127.0.0.1", int(os.environ["PORT"]), application, Server).serve_forever()"#;

fn url(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

/// The one user, for the client and for the services.
fn credentials() -> [(&'static str, String); 6] {
    [
        ("auth_url", format!("{}/v3", url(KEYSTONE_PORT))),
        ("username", "admin".into()),
        ("password", "lab".into()),
        ("project_name", "admin".into()),
        ("user_domain_id", "default".into()),
        ("project_domain_id", "default".into()),
    ]
}

pub struct Services {
    netns: Netns,
    dir: PathBuf,
    venv: String,
    /// Neutron runs `ovsdb-client`.
    ovn_programs: PathBuf,
    /// The `[ovn]` section.
    ovn_config: String,
    /// Empty until Keystone runs.
    token: String,
}

impl Services {
    /// Builds the provider's wheel, and installs it where only these services find it.
    pub fn install(netns: &Netns, ovn: &Central) -> Result<Self> {
        let services = Self {
            netns: netns.clone(),
            dir: netns.path("openstack"),
            venv: script(&[])?,
            ovn_programs: ovn.path("bin"),
            ovn_config: format!(
                "[ovn]\novn_nb_connection = unix:{}\novn_sb_connection = {}\n",
                ovn.path("nb.sock").display(),
                ovn.unix(),
            ),
            token: String::new(),
        };
        fs::create_dir(&services.dir)?;
        let clouds = json!({"clouds": {"lab": {
            "auth": Value::from_iter(credentials()),
            "network_endpoint_override": url(NEUTRON_PORT),
            "load_balancer_endpoint_override": url(OCTAVIA_PORT),
        }}});
        fs::write(services.dir.join("clouds.yaml"), clouds.to_string())?;
        let mut install = services.command(
            r#"cp -r "$DATABASES"/{data,keys} .
               pip wheel --quiet --no-index --no-deps --no-build-isolation "$SOURCE"
               pip install --quiet --no-index --no-deps --target provider ./*.whl"#,
        );
        install.env("DATABASES", script(&["databases"])?);
        process::run(install.env("SOURCE", format!("{REPOSITORY}/octavia")), "")?;
        Ok(services)
    }

    /// A script that runs in the folder, and finds the installed programs.
    pub fn command(&self, script: &str) -> Command {
        let mut command = self.netns.command("bash");
        command.args(["-euc", script]).current_dir(&self.dir);
        command.env_clear().env("LANG", "C.UTF-8");
        let (venv, ovn) = (&self.venv, self.ovn_programs.display());
        command.env("PATH", format!("{venv}/bin:{ovn}:/usr/sbin:/usr/bin"));
        command.envs(["HOME", "TMPDIR"].map(|name| (name, &self.dir)));
        command.env("PYTHONPATH", self.dir.join("provider"));
        command.env("OS_CLOUD", "lab");
        command
    }

    pub fn neutron(&self) -> Api<'_> {
        Api::new(&self.netns, url(NEUTRON_PORT) + "/v2.0", &self.token)
    }

    pub fn octavia(&self) -> Api<'_> {
        Api::new(&self.netns, url(OCTAVIA_PORT) + "/v2/lbaas", &self.token)
    }

    /// Starts MariaDB, Keystone and Neutron, and waits until they answer.
    pub fn start_base(&mut self) -> Result<[Process; 3]> {
        let database = self.start(
            "mariadb",
            "mariadbd --no-defaults --user=root --datadir=$PWD/data --socket=$PWD/db.sock \
             --skip-networking --skip-grant-tables --innodb-log-file-size=8M --debug-no-sync",
        )?;
        let keys =
            "[fernet_tokens]\nkey_repository = keys\n[fernet_receipts]\nkey_repository = keys";
        let mut keystone = self.start_wsgi("keystone", KEYSTONE_PORT, keys)?;
        let config = format!(
            "[DEFAULT]\ncore_plugin = ml2\nservice_plugins = ovn-router\n\
             api_paste_config = {}/etc/neutron/api-paste.ini\nstate_path = {}\nrpc_workers = 0\n\
             notify_nova_on_port_status_changes = false\nnotify_nova_on_port_data_changes = false\n\
             [ml2]\nmechanism_drivers = ovn\ntype_drivers = geneve,flat\n\
             project_network_types = geneve\nextension_drivers = port_security\n\
             [ml2_type_geneve]\nvni_ranges = 1:100\nmax_header_size = 38\n",
            self.venv,
            self.dir.display()
        );
        let mut neutron = self.start_wsgi("neutron", NEUTRON_PORT, &config)?;
        Api::new(&self.netns, url(KEYSTONE_PORT), "").wait_ready(&mut keystone, "v3")?;
        let mut issue = self.command("openstack token issue -f value -c id");
        self.token = process::run(&mut issue, "")?.trim().to_owned();
        self.neutron().wait_ready(&mut neutron, "networks")?;
        Ok([neutron, keystone, database])
    }

    pub fn configure_octavia(&self, settings: &str) -> Result<()> {
        let (login, neutron) = (login(), url(NEUTRON_PORT));
        let config = format!(
            "[oslo_messaging]\ntopic = octavia\n[service_auth]\n{login}\
             [neutron]\n{login}endpoint_override = {neutron}\n{settings}"
        );
        self.configure("octavia", &config)
    }

    /// The OVN provider looks for the agent's sockets in `/run/octavia` whatever the config says, so
    /// Octavia gets a `/run` that has only those and the labs.
    pub fn start_octavia(&self, program: &str) -> Result<Process> {
        let command_line = format!(
            "unshare --mount bash -euc 'mkdir -p run/octavia .{LABS_DIR}
                 mount --bind {LABS_DIR} .{LABS_DIR}
                 mount --rbind run /run
                 exec {program} --config-file octavia.conf'"
        );
        self.start(program, &command_line)
    }

    pub fn pretend_ovn_provider_is(&self, version: &str) -> Result<()> {
        let mut copy = self.command(
            r#"cp -r "$VENV"/lib/*/site-packages/ovn_octavia_provider-*.dist-info provider
               sed -i "s/^Version: .*/Version: $VERSION/" provider/ovn_octavia_provider-*/METADATA"#,
        );
        process::run(copy.env("VENV", &self.venv).env("VERSION", version), "").map(drop)
    }

    fn configure(&self, service: &str, own: &str) -> Result<()> {
        let (dir, ovn, login) = (self.dir.display(), &self.ovn_config, login());
        let config = format!(
            "[DEFAULT]\ntransport_url = fake://\n[keystone_authtoken]\n{login}{ovn}\
             [database]\nconnection = mysql+pymysql://root@/{service}?unix_socket={dir}/db.sock\n\
             retry_interval = 1\n{own}"
        );
        Ok(fs::write(self.dir.join(format!("{service}.conf")), config)?)
    }

    fn start_wsgi(&self, service: &str, port: u16, config: &str) -> Result<Process> {
        self.configure(service, config)?;
        let files = format!("OS_{}_CONFIG_FILES", service.to_uppercase());
        // Neutron must be told that it is the only worker.
        let command_line = format!(
            "env {files}=$PWD/{service}.conf WSGI_MODULE={service}.wsgi.api PORT={port} \
             ASGI_WORKERS=1 python -c '{WSGI_SERVER}'"
        );
        self.start(service, &command_line)
    }

    fn start(&self, name: &str, command_line: &str) -> Result<Process> {
        (self.netns).spawn(name, &mut self.command(&format!("exec {command_line}")))
    }
}

/// The lines with which a section of a service's config logs in to Keystone.
fn login() -> String {
    let lines = credentials().map(|(key, value)| format!("{key} = {value}\n"));
    lines.concat() + "auth_type = password\n"
}

/// The folder that `scripts/openstack` prints.
fn script(arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(format!("{REPOSITORY}/scripts/openstack"));
    Ok(process::run(command.args(arguments), "")?.trim().to_owned())
}
