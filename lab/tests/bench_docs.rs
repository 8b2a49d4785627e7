//! `evpulse-lab bench-docs`, on a copy of the repository's own docs.

mod docs_copy;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use self::docs_copy::{Docs, FILES};

const CHECKERS: [&str; 3] = ["evpulse port", "evpulse direct", "HAProxy"];

fn docs_with(name: &str, results: &str) -> Result<Docs> {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("bench-docs-{name}"));
    let _ = fs::remove_dir_all(&dir);
    let docs = Docs::copy_into(&dir)?;
    fs::write(dir.join("results.json"), results)?;
    Ok(docs)
}

/// A suite whose measures each have the medians of the first of [`CHECKERS`], give or take 1.
fn suite(measures: &[(&str, &str, &[f64])]) -> Value {
    let mut rows = Vec::new();
    for &(measure, unit, medians) in measures {
        for (label, median) in CHECKERS.iter().zip(medians) {
            let (least, most) = (median - 1.0, median + 1.0);
            rows.push(json!({
                "measure": measure, "unit": unit, "label": label,
                "median": median, "least": least, "most": most, "samples": [least, median, most],
            }));
        }
    }
    json!({ "conditions": "A test's machine.", "backends": 2048, "rows": rows })
}

fn cpu_results() -> String {
    let cpu = suite(&[
        ("CPU per check", "µs", &[8.0, 4.0, 32.0]),
        ("Core busy by /proc/stat", "%", &[2.0, 2.0, 9.0]),
        ("Memory", "MB", &[20.0, 20.0, 40.0]),
    ]);
    json!({ "cpu": cpu }).to_string()
}

fn texts(docs: &Docs) -> Result<[String; 3]> {
    let [page, readme, chart] = FILES.map(|file| fs::read_to_string(docs.dir.join(file)));
    Ok([page?, readme?, chart?])
}

fn rewritten(docs: &Docs) -> Result<[String; 3]> {
    let output = docs.write()?;
    ensure!(output.status.success(), "{output:?}");
    texts(docs)
}

fn region<'a>(text: &'a str, name: &str) -> Result<&'a str> {
    let rest = text.split_once(&format!("<!-- bench:{name} -->"));
    let inside = rest.and_then(|(_, rest)| rest.split_once(&format!("<!-- /bench:{name} -->")));
    Ok(inside.with_context(|| format!("no region {name}"))?.0)
}

/// Checks that the command fails with `cause`, and leaves the files as they are.
fn refused(docs: &Docs, cause: &str) -> Result<()> {
    let (before, output) = (texts(docs)?, docs.write()?);
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.code() == Some(1) && said.contains(cause),
        "{cause}: {output:?}"
    );
    ensure!(texts(docs)? == before, "{cause}: a file has changed");
    Ok(())
}

#[test]
fn a_suites_main_measures_reach_the_page_the_readme_and_the_chart() -> Result<()> {
    let [page, readme, chart] = rewritten(&docs_with("cpu", &cpu_results())?)?;
    assert_eq!(
        region(&page, "cpu")?,
        "\n\n| | evpulse port | evpulse direct | HAProxy |\n\
         |---|---|---|---|\n\
         | CPU per check | 8 µs (7 to 9): 4.0× less | 4 µs (3 to 5): 8.0× less | 32 µs (31 to 33) |\n\
         | Memory | 20 MB (19 to 21): 2.0× less | 20 MB (19 to 21): 2.0× less | 40 MB (39 to 41) |\n\
         \n<sub>`cpu`: A test's machine.</sub>\n\n"
    );
    assert_eq!(
        region(&readme, "cpu")?,
        "CPU per TCP check, with 2,048 backends checked each second | 8 µs | 4 µs | 32 µs"
    );
    assert!(region(&chart, "cpu")?.contains(">32 µs<"), "{chart}");
    assert!(region(&chart, "memory")?.contains(">40 MB<"), "{chart}");
    Ok(())
}

#[test]
fn the_prose_and_the_suites_without_results_are_kept() -> Result<()> {
    let docs = docs_with("kept", &cpu_results())?;
    let (before, after) = (texts(&docs)?, rewritten(&docs)?);
    let measured = [&["cpu"][..], &["cpu"], &["cpu", "memory"]];
    for ((before, after), names) in before.iter().zip(&after).zip(measured) {
        let mut restored = after.clone();
        for name in names {
            restored = restored.replace(region(after, name)?, region(before, name)?);
        }
        assert_eq!(&restored, before);
    }
    assert_eq!(rewritten(&docs)?, after, "a second run changed something");
    Ok(())
}

#[test]
fn a_rate_whose_limit_was_not_found_is_shown_as_a_lower_bound() -> Result<()> {
    let rate = suite(&[
        (
            "Highest rate on one core",
            "checks/s",
            &[9000.0, 8000.0, 1000.0],
        ),
        ("Limit not found; it is above", "checks/s", &[9000.0]),
    ]);
    let docs = docs_with("bound", &json!({ "rate": rate }).to_string())?;
    let [page, readme, _] = rewritten(&docs)?;
    let row = "| Limit not found; it is above | 9,000 checks/s (8,999 to 9,001) | | |";
    assert!(region(&page, "rate")?.contains(row), "{page}");
    let cells = "| At least 9,000 checks/s | 8,000 checks/s | 1,000 checks/s";
    assert!(region(&readme, "rate")?.ends_with(cells), "{readme}");
    Ok(())
}

#[test]
fn missing_damaged_or_incomplete_results_change_nothing() -> Result<()> {
    let whole = cpu_results();
    let only_port = suite(&[("CPU per check", "µs", &[8.0]), ("Memory", "MB", &[20.0])]);
    for (results, cause) in [
        (&whole[..whole.len() / 2], "results.json is damaged"),
        (
            &whole.replace("\"cpu\"", "\"gpu\""),
            "results.json is damaged",
        ),
        ("{}", "have no suite"),
        (&whole.replace("Memory", "RSS"), "it has no \"Memory\""),
        (
            &json!({ "cpu": only_port }).to_string(),
            "it has no \"CPU per check\" for evpulse direct",
        ),
    ] {
        refused(&docs_with("results", results)?, cause)?;
    }
    let docs = docs_with("results", "")?;
    fs::remove_file(docs.dir.join("results.json"))?;
    refused(&docs, "results.json, which `make bench` writes")
}

#[test]
fn a_bad_marker_in_any_file_changes_nothing() -> Result<()> {
    let (open, close) = ("<!-- bench:rate -->", "<!-- /bench:rate -->");
    for file in FILES {
        for (new_open, new_close, cause) in [
            ("", close, "bench:rate --> is missing"),
            (open, "", "/bench:rate --> is missing"),
            (&open.repeat(2), close, "more than once"),
            (close, open, "comes before"),
            (
                &format!("{open}<!-- bench:other -->"),
                close,
                "another marker",
            ),
        ] {
            let docs = docs_with("markers", &cpu_results())?;
            let path = docs.dir.join(file);
            let text = fs::read_to_string(&path)?;
            let inside = region(&text, "rate")?;
            let spoiled = format!("{new_open}{inside}{new_close}");
            fs::write(
                path,
                text.replace(&format!("{open}{inside}{close}"), &spoiled),
            )?;
            refused(&docs, cause)?;
        }
    }
    Ok(())
}

#[test]
fn a_file_that_cannot_be_written_changes_nothing() -> Result<()> {
    let docs = docs_with("unwritable", &cpu_results())?;
    fs::create_dir(docs.dir.join("docs/images/benchmark.svg.draft"))?;
    refused(&docs, "cannot write")?;
    assert!(!docs.dir.join("README.md.draft").exists());
    Ok(())
}
