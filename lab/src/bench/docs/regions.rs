//! The generated parts of a file, each between `<!-- bench:NAME -->` and `<!-- /bench:NAME -->`.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

pub struct Region {
    pub name: String,
    /// With `None` it keeps its present text.
    pub text: Option<String>,
}

/// Fails unless the file has each region once, even one that it keeps.
pub fn rewrite(file: &str, regions: &[Region]) -> Result<String> {
    let mut file = file.to_owned();
    for region in regions {
        let inside = find(&file, &region.name)?;
        if let Some(text) = &region.text {
            file.replace_range(inside, text);
        }
    }
    Ok(file)
}

/// What lies between a region's markers.
fn find(file: &str, name: &str) -> Result<Range<usize>> {
    let (open, close) = (
        format!("<!-- bench:{name} -->"),
        format!("<!-- /bench:{name} -->"),
    );
    let (start, end) = (position(file, &open)? + open.len(), position(file, &close)?);
    ensure!(start <= end, "{close} comes before {open}; swap them");
    let inside = &file[start..end];
    ensure!(
        !inside.contains("<!-- bench:") && !inside.contains("<!-- /bench:"),
        "another marker lies between {open} and {close}; move it out"
    );
    Ok(start..end)
}

fn position(file: &str, marker: &str) -> Result<usize> {
    match file.match_indices(marker).collect::<Vec<_>>()[..] {
        [(position, _)] => Ok(position),
        [] => bail!("the marker {marker} is missing; put it back"),
        _ => bail!("the marker {marker} is there more than once; keep one"),
    }
}
