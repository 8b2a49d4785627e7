//! Reading the config file again, away from the control thread.

use std::path::PathBuf;
use std::thread;

use tokio::sync::oneshot;

use crate::config::{self, Config, ConfigErrors};

/// Parsing a large file takes a second of CPU, which probes have the better claim to.
const NICENESS: i32 = 15;

pub struct Reloader {
    path: PathBuf,
    loading: Option<oneshot::Receiver<Result<Config, ConfigErrors>>>,
    /// The file may have changed since the load in progress began.
    again: bool,
    /// Why the file on disk is not the running config.
    pub refusal: Option<String>,
}

impl Reloader {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            loading: None,
            again: false,
            refusal: None,
        }
    }

    pub fn start(&mut self) {
        self.again = self.loading.is_some();
        if self.again {
            return;
        }
        let (path, (result, loading)) = (self.path.clone(), oneshot::channel());
        let load = move || {
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
            let _ = result.send(config::load(&path));
        };
        match thread::Builder::new().name("reload".into()).spawn(load) {
            Ok(_) => self.loading = Some(loading),
            Err(error) => self.refuse(vec![format!("cannot start a thread: {error}")]),
        }
    }

    /// Waits for a load that gives a valid config. Cancel-safe.
    pub async fn loaded(&mut self) -> Config {
        while let Some(loading) = &mut self.loading {
            let result = loading.await;
            self.loading = None;
            if self.again {
                self.start();
            }
            match result {
                Ok(Ok(config)) => {
                    self.refusal = None;
                    return config;
                }
                Ok(Err(errors)) => self.refuse(describe(&errors)),
                Err(_) => {}
            }
        }
        std::future::pending().await
    }

    fn refuse(&mut self, causes: Vec<String>) {
        for cause in &causes {
            tracing::error!("reload refused, and the old config keeps running: {cause}");
        }
        let first = causes.into_iter().next();
        self.refusal = first.map(|cause| format!("the last reload was refused: {cause}"));
    }
}

fn describe(errors: &ConfigErrors) -> Vec<String> {
    let problems = errors.problems.iter().map(|problem| {
        let line = problem.line.map(|line| format!(":{line}"));
        let help = problem.help.as_ref().map(|help| format!(" ({help})"));
        let (line, help) = (line.unwrap_or_default(), help.unwrap_or_default());
        format!("{}{line}: {}{help}", problem.file, problem.message)
    });
    problems.collect()
}
