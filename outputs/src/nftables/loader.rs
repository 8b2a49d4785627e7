//! Changing the table's rules, which takes `nft`. This runs apart from the thread that renews leases.

use anyhow::{Context, Result, ensure};

use super::kernel::{Definition, Kernel};
use super::rules::Rules;
use super::sets::{SetId, TableCopy};
use super::shape::Shape;
use super::{nft, script};

/// The steps that replace a table in service are `Stage`, `Install` and `Refresh`. Frontends move to
/// the staging copy after the first, and back to the main one after the second.
pub enum Load {
    /// Adds an empty staging copy ahead of whatever the table has.
    Stage,
    /// Replaces all but this staging copy by an empty main copy.
    Install(TableCopy, Shape),
    /// Gives the main copy new rules, and removes all else.
    Refresh,
}

pub enum Outcome {
    /// This copy is empty, and what served before serves until it has been filled.
    Added(TableCopy),
    /// The table is an empty main copy. There was none, or none that could be built on.
    Replaced,
    Refreshed,
}

pub struct Loaded {
    pub outcome: Outcome,
    pub shape: Shape,
    /// The sets of the main copy that we fill, and the table as it was read back if it has only
    /// that copy.
    pub sets: Vec<SetId>,
    pub definition: Option<Definition>,
}

pub fn run(load: Load, shape: Shape) -> Result<Loaded> {
    let mut kernel = Kernel::open().context("this kernel has no nftables")?;
    let existing = kernel
        .parts()
        .context("cannot read nftables, which takes CAP_NET_ADMIN")?;
    let main = Rules::new(TableCopy::Main, &shape);
    let step = match (load, existing) {
        (_, None) => None,
        (Load::Stage, Some(parts)) => {
            let copy = TableCopy::unused(parts.sets.keys().chain(parts.chains.keys()));
            Some((
                script::add_ahead(&Rules::new(copy, &shape)),
                Outcome::Added(copy),
            ))
        }
        (Load::Install(copy, staged), Some(parts)) => {
            let staging = Rules::new(copy, &staged);
            let script = script::rewrite(&parts, &[&staging, &main], &staging);
            Some((script, Outcome::Added(TableCopy::Main)))
        }
        (Load::Refresh, Some(parts)) => {
            Some((script::rewrite(&parts, &[&main], &main), Outcome::Refreshed))
        }
    };
    // A step fails if the table has a part with one of our names and another type.
    let outcome = match step.map(|(script, outcome)| nft::run(&script).map(|()| outcome)) {
        Some(Ok(outcome)) => outcome,
        Some(Err(error)) if !error.is::<nft::Refused>() => return Err(error),
        Some(Err(_)) | None => nft::run(&script::replace(&main)).map(|()| Outcome::Replaced)?,
    };
    let definition = match outcome {
        Outcome::Added(_) => None,
        Outcome::Replaced | Outcome::Refreshed => {
            let definition = kernel.definition()?;
            ensure!(
                definition.rules.len() == main.count(),
                "someone changed it while it was being loaded"
            );
            Some(definition)
        }
    };
    let sets = main.sets.into_keys();
    Ok(Loaded {
        outcome,
        sets: sets.filter(|it| !it.is_filled_by_kernel()).collect(),
        definition,
        shape,
    })
}
