//! Checks that carry data, as `validate` and the store meet them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use evpulse::failure::Failure;
use evpulse::state::Store;
use evpulse::state::objects::Write;
use evpulse_config::{Catalog, Document, Kind};
use serde_json::Value;

use crate::{BLUE, Folder, WEB, assert_refused, valid};

/// Every key of every type.
const CHECKS: &str = include_str!("../../../fuzz/seeds/config/checks.toml");
const SECTION: &str = "[tls.internal]\n";
const STORED: &str = r#"{"name": "web", "tenant": "blue", "backends": ["198.18.0.11:80"],
    "check": [{}, {"type": "https", "tls": "internal", "headers": {"Cookie": "s3cret"}}]}"#;

fn validate(config: &Path, flag: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_evpulse"));
    command.args(["validate", flag, "--config"]).arg(config);
    command.output().unwrap()
}

fn open(folder: &Folder, config: &str) -> anyhow::Result<(Store, Catalog)> {
    let loaded = evpulse_config::load(&folder.write("evpulse.toml", config))?;
    let (store, catalog, _) = Store::open_with(&folder.0.path().join("state"), loaded)?;
    Ok((store, catalog))
}

#[test]
fn validate_prints_every_key_as_a_config_that_means_the_same() {
    let output = validate(&Folder::new().write("checks.toml", CHECKS), "--json");
    assert_eq!(valid(&output.stdout), valid(CHECKS));
    let json: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        json["pool"][1]["check"]["headers"]["Authorization"],
        "Bearer abc"
    );
}

#[test]
fn the_openapi_document_has_every_key_of_a_check() {
    let document: Value = serde_json::from_str(include_str!("../../../docs/openapi.json")).unwrap();
    let described = document["components"]["schemas"]["Check"]["properties"].as_object();
    let mut described = Vec::from_iter(described.unwrap().keys().map(String::as_str));
    described.retain(|key| *key != "echo");
    let mut written = Vec::new();
    for pool in valid(CHECKS).pools {
        let check =
            serde_json::from_str::<Value>(&evpulse_config::pool_json(&pool)).unwrap()["check"]
                .take();
        let checks = check.as_array().cloned().unwrap_or(vec![check]);
        written.extend(
            checks
                .iter()
                .flat_map(|it| it.as_object().unwrap().keys().cloned()),
        );
    }
    written.sort();
    written.dedup();
    described.sort_unstable();
    assert_eq!(described, written);
}

#[test]
fn a_header_with_a_line_break_is_refused_at_its_line() {
    let check = "[pool.check]\ntype = 'http'\nheaders.Cookie = \"a\\r\\nHost: b\"";
    assert_refused(
        format!("{BLUE}{WEB}backends = []\n{check}"),
        12,
        "line break",
    );
}

#[test]
fn a_stored_pool_is_private_and_outlasts_a_start_without_its_tls_section() {
    let (folder, config) = (Folder::new(), format!("{BLUE}{SECTION}"));
    let (mut store, mut catalog) = open(&folder, &config).unwrap();
    let request = Document::new("request", STORED.into()).unwrap();
    let put = catalog.read(Some(Kind::Pool), &request).unwrap();
    let proposal = catalog.propose(put.clone()).unwrap();
    let stored = proposal.pools().next().cloned().unwrap();
    let write = Write {
        put,
        ..Write::default()
    };
    store.write(&write, &catalog).unwrap();
    let file = fs::metadata(folder.0.path().join("state/objects.json")).unwrap();
    assert_eq!(file.permissions().mode() & 0o007, 0);

    let failure: Failure = open(&folder, BLUE).err().unwrap().downcast().unwrap();
    let refusal = failure.body.details.unwrap().to_string();
    assert!(
        refusal.contains("no section [tls.internal]") && !refusal.contains("s3cret"),
        "{refusal}"
    );
    assert_eq!(open(&folder, &config).unwrap().1.pool("web"), Some(&stored));
}
