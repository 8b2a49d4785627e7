//! Writing the benchmark's results into the docs.

mod headlines;
mod regions;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use self::regions::Region;
use super::figures::Figures;
use super::plot;
use super::results::Results;
use super::suites::Suite;

#[derive(Args)]
pub struct Options {
    /// The folder with results.json, which is the benchmark's --out
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    from: PathBuf,
    /// The folder with README.md and docs
    #[arg(long, value_name = "DIR", default_value = ".")]
    repository: PathBuf,
}

/// Rewrites the regions of the suites that have results. Bad input changes no file.
pub fn run(options: &Options) -> Result<()> {
    let results = Results::read(&options.from)?;
    let from = options.from.display();
    ensure!(
        !results.0.is_empty(),
        "the results in {from} have no suite; run `make bench`"
    );
    let region = |name: String, suite: Suite, render: &dyn Fn(&Figures) -> Result<String>| {
        let text = results.0.get(&suite).map(render).transpose();
        let text = text.with_context(|| {
            let suite = suite.name();
            format!("the suite {suite} in {from} is incomplete; run it again with every checker")
        })?;
        anyhow::Ok(Region { name, text })
    };
    let page = (Suite::value_variants().iter())
        .map(|&suite| region(suite.name(), suite, &|it| tables::render(suite, it)));
    let readme = (headlines::ALL.iter())
        .map(|line| region(line.suite.name(), line.suite, &|it| line.render(it)));
    let chart = (0..).zip(&plot::PANELS).map(|(place, panel)| {
        let render = |figures: &Figures| Ok(format!("\n{}", panel.draw(figures, place)));
        region(panel.name.into(), panel.suite, &render)
    });
    let files: [(_, Vec<_>); 3] = [
        ("docs/performance.md", page.collect::<Result<_>>()?),
        ("README.md", readme.collect::<Result<_>>()?),
        ("docs/images/benchmark.svg", chart.collect::<Result<_>>()?),
    ];

    let mut rewritten = Vec::new();
    for (name, regions) in files {
        let file = options.repository.join(name);
        let text = fs::read_to_string(&file).with_context(|| {
            format!(
                "cannot read {}; name the repository with --repository",
                file.display()
            )
        })?;
        let text = regions::rewrite(&text, &regions)
            .with_context(|| format!("cannot rewrite {}", file.display()))?;
        rewritten.push((file, text));
    }
    replace_all(&rewritten)?;

    let (written, kept): (Vec<_>, Vec<_>) =
        (Suite::value_variants().iter()).partition(|suite| results.0.contains_key(suite));
    for (what, suites) in [("Written", written), ("Kept, with no results", kept)] {
        if !suites.is_empty() {
            let names: Vec<_> = suites.into_iter().map(Suite::name).collect();
            println!("{what}: {}", names.join(" "));
        }
    }
    Ok(())
}

/// Replaces no file until a draft of each has been written.
fn replace_all(files: &[(PathBuf, String)]) -> Result<()> {
    let draft = |file: &Path| file.with_added_extension("draft");
    let failed = |file: &Path| format!("cannot write {}", file.display());
    let write = |(file, text): &(PathBuf, String)| {
        fs::write(draft(file), text).with_context(|| failed(file))
    };
    let rename =
        |(file, _): &(PathBuf, String)| fs::rename(draft(file), file).with_context(|| failed(file));
    let outcome =
        (files.iter().try_for_each(write)).and_then(|()| files.iter().try_for_each(rename));
    if outcome.is_err() {
        for (file, _) in files {
            // Some drafts were never written.
            let _ = fs::remove_file(draft(file));
        }
    }
    outcome
}
