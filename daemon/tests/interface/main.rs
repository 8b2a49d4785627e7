//! The config, the commands and the API, as their users meet them. Nothing here needs privileges.

mod api;
mod balancing;
mod checks;
mod commands;
mod config;
mod connections;
mod limits;
mod manual;
mod problems;
mod routed;

use std::fs;
use std::path::PathBuf;

use evpulse_config::{Config, ConfigErrors};
use tempfile::TempDir;

/// Five lines.
const BLUE: &str = r#"[[tenant]]
name = "blue"
vni = 10100
source_mac = "02:65:76:00:00:01"
source_ips = ["198.18.0.250"]
"#;

/// Three lines: a pool that still needs its backends.
const WEB: &str = "[[pool]]\nname = \"web\"\ntenant = \"blue\"\n";

/// Every key.
const FULL: &str = include_str!("full.toml");

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }
}

fn load(content: impl AsRef<[u8]>) -> Result<Config, ConfigErrors> {
    evpulse_config::load(&Folder::new().write("evpulse.toml", content)).map(|loaded| loaded.config)
}

#[track_caller]
fn valid(content: impl AsRef<[u8]>) -> Config {
    match load(content) {
        Ok(config) => config,
        Err(errors) => panic!("{errors}"),
    }
}

/// Asserts that `content` has one problem, on `line`, whose message or help has `cause`.
#[track_caller]
fn assert_refused(content: impl AsRef<[u8]>, line: usize, cause: &str) {
    let Err(errors) = load(content) else {
        panic!("accepted, though it should fail with {cause:?}");
    };
    let [problem] = errors.problems.as_slice() else {
        panic!("expected only {cause:?}:\n{errors}");
    };
    let said = format!(
        "{}; {}",
        problem.message,
        problem.help.as_deref().unwrap_or("")
    );
    assert!(said.contains(cause), "expected {cause:?}:\n{errors}");
    assert_eq!(problem.line, Some(line), "{errors}");
    assert!(
        errors
            .to_string()
            .contains(&format!("evpulse.toml:{line}:")),
        "{errors}"
    );
}
