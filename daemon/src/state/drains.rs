//! `drains.json` in the state directory: whether this host is drained, and its copy of the drains of
//! the whole fleet. They are not in `objects.json`, since the release ce8c78c refuses a key there
//! that it does not know.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use evpulse_config::read_at_most;
use evpulse_engine::ConfigChange;
use evpulse_engine::drains::DrainsByPool;
use serde::{Deserialize, Serialize};

use super::journal::{Durability, Journal};
use super::store::{Unusable, create_dir};

const VERSION: u32 = 1;
/// A fleet's records take no more.
const MAX_BYTES: usize = 128 << 20;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Contents {
    version: u32,
    #[serde(default)]
    host: bool,
    #[serde(default)]
    fleet: Arc<DrainsByPool>,
}

pub struct DrainFile {
    journal: Journal,
    contents: Contents,
}

impl DrainFile {
    /// It creates nothing.
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        let path = dir.join("drains.json");
        let name = path.display().to_string();
        let contents = match read_at_most(&path, MAX_BYTES) {
            Ok(text) => text
                .with_context(|| format!("it is larger than {} MiB", MAX_BYTES >> 20))
                .and_then(|text| decode(&text))
                .context(Unusable(name))?,
            Err(error) if error.kind() == ErrorKind::NotFound => Contents {
                version: VERSION,
                ..Contents::default()
            },
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(error).context(Unusable(name));
            }
            Err(error) => return Err(error).context(format!("cannot read the state file {name}")),
        };
        Ok(Self {
            journal: Journal::new(std::path::absolute(&path)?, Durability::Synced),
            contents,
        })
    }

    /// What it adds to the first config.
    pub fn changes(&self) -> [ConfigChange; 2] {
        [
            ConfigChange::SetHostDrained(self.contents.host),
            ConfigChange::InheritFleetDrains(self.contents.fleet.clone()),
        ]
    }

    /// Says whether that is a change. If it fails, nothing has changed.
    pub fn set_host(&mut self, host: bool) -> anyhow::Result<bool> {
        self.write(Contents {
            host,
            ..self.contents.clone()
        })
    }

    pub fn set_fleet(&mut self, fleet: Arc<DrainsByPool>) -> anyhow::Result<bool> {
        self.write(Contents {
            fleet,
            ..self.contents.clone()
        })
    }

    fn write(&mut self, contents: Contents) -> anyhow::Result<bool> {
        if contents == self.contents {
            return Ok(false);
        }
        let (text, path) = (serde_json::to_vec(&contents)?, self.journal.path());
        let failure = format!("cannot write {}", path.display());
        (path.parent().map_or(Ok(()), create_dir))
            .and_then(|()| self.journal.replace(&text))
            .context(failure)?;
        self.contents = contents;
        Ok(true)
    }
}

fn decode(text: &[u8]) -> anyhow::Result<Contents> {
    let contents: Contents = serde_json::from_slice(text)?;
    let version = contents.version;
    ensure!(
        version == VERSION,
        "it has version {version}, and this evpulse reads version {VERSION}"
    );
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_file_is_made_by_the_first_change_and_keeps_both_kinds() -> anyhow::Result<()> {
        let parent = tempfile::tempdir()?;
        let dir = parent.path().join("state");
        let mut file = DrainFile::open(&dir)?;
        assert!(!file.set_host(false)? && !file.set_fleet(Arc::default())? && !dir.exists());
        let fleet = [("web".into(), [([198, 18, 0, 1], 80).into()].into())];
        assert!(file.set_host(true)? && file.set_fleet(Arc::new(fleet.clone().into()))?);
        let wanted = [
            ConfigChange::SetHostDrained(true),
            ConfigChange::InheritFleetDrains(Arc::new(fleet.into())),
        ];
        assert_eq!(DrainFile::open(&dir)?.changes(), wanted);
        Ok(())
    }

    #[test]
    fn a_damaged_or_newer_file_is_not_taken_for_no_drains() -> anyhow::Result<()> {
        let dir = tempfile::tempdir()?;
        for text in ["", "{\"version\":1,\"host\":tr", "{\"version\":2}"] {
            fs::write(dir.path().join("drains.json"), text)?;
            let error = DrainFile::open(dir.path()).err().context(text)?;
            assert!(error.is::<Unusable>(), "{error:#}");
        }
        Ok(())
    }
}
