//! The files that keep the figures across runs.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::figures::Figures;
use super::plot;
use super::suites::Suite;

const JSON_FILE: &str = "results.json";

/// The latest run of each suite.
#[derive(Default, Serialize, Deserialize)]
pub struct Results(pub BTreeMap<Suite, Figures>);

impl Results {
    /// As [`read`](Self::read), but a folder without the file has no results.
    pub fn load(dir: &Path) -> Result<Self> {
        match dir.join(JSON_FILE).try_exists() {
            Ok(false) => Ok(Self::default()),
            _ => Self::read(dir),
        }
    }

    pub fn read(dir: &Path) -> Result<Self> {
        let file = dir.join(JSON_FILE);
        let json = fs::read(&file).with_context(|| {
            format!("cannot read {}, which `make bench` writes", file.display())
        })?;
        serde_json::from_slice(&json).with_context(|| {
            format!(
                "{} is damaged; move it away, and run `make bench`",
                file.display()
            )
        })
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        let tables = self
            .0
            .iter()
            .map(|(&suite, figures)| figures.markdown(&suite.title()));
        let files = [
            (JSON_FILE, Some(serde_json::to_string_pretty(self)?)),
            ("results.md", Some(tables.collect::<Vec<_>>().join("\n"))),
            ("results.svg", plot::draw(&self.0)),
        ];
        for (name, text) in files {
            if let Some(text) = text {
                let (draft, file) = (dir.join("draft"), dir.join(name));
                (fs::write(&draft, text).and_then(|()| fs::rename(draft, &file)))
                    .with_context(|| format!("cannot write {}", file.display()))?;
            }
        }
        Ok(())
    }
}
