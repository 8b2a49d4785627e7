//! A copy of the files that `evpulse-lab bench-docs` rewrites.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::Result;

pub const FILES: [&str; 3] = [
    "docs/performance.md",
    "README.md",
    "docs/images/benchmark.svg",
];

pub struct Docs {
    pub dir: PathBuf,
}

impl Docs {
    pub fn copy_into(dir: &Path) -> Result<Self> {
        let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        fs::create_dir_all(dir.join("docs/images"))?;
        for file in FILES {
            fs::copy(repository.join(file), dir.join(file))?;
        }
        Ok(Self { dir: dir.into() })
    }

    /// Runs the command on the copy, with the results.json in the same folder.
    pub fn write(&self) -> Result<Output> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_evpulse-lab"));
        command.args(["bench-docs", "--from"]).arg(&self.dir);
        Ok(command.arg("--repository").arg(&self.dir).output()?)
    }
}
