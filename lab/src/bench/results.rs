//! The files that keep the figures across runs.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::figures::Figures;
use super::plot;
use super::suites::Suite;

/// The latest run of each suite.
#[derive(Default, Serialize, Deserialize)]
pub struct Results(pub BTreeMap<Suite, Figures>);

impl Results {
    pub fn load(dir: &Path) -> Result<Self> {
        let file = dir.join("results.json");
        match fs::read_to_string(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            text => (text.map_err(anyhow::Error::from))
                .and_then(|text| Ok(serde_json::from_str(&text)?))
                .with_context(|| format!("cannot read {}; move it away", file.display())),
        }
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        let tables = self
            .0
            .iter()
            .map(|(&suite, figures)| figures.markdown(&suite.title()));
        let files = [
            ("results.json", Some(serde_json::to_string_pretty(self)?)),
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
