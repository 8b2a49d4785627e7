//! The transactions that `nft` is given. They make sets and rules, and no elements.

use std::collections::{BTreeMap, BTreeSet};

use super::kernel::{Parts, TABLE};
use super::rules::{Hook, Rules};

/// The table with the sets and chains of `copies`. Its hooks have the rules of `hooked`, in order.
fn table(copies: &[&Rules], hooked: &[&Rules]) -> String {
    let mut text = format!("table inet {TABLE} {{\n");
    let mut hooks = BTreeMap::<Hook, Vec<&str>>::new();
    // Copies share some of these.
    let sets: BTreeSet<_> = copies.iter().flat_map(|it| it.sets.values()).collect();
    text.extend(sets.into_iter().map(String::as_str));
    for copy in copies {
        for (name, rules) in &copy.chains {
            text += &format!("chain {name} {{\n{}\n}}\n", rules.join("\n"));
        }
        hooks.extend(copy.hooks.keys().map(|&hook| (hook, Vec::new())));
    }
    for (hook, rules) in hooked.iter().flat_map(|copy| &copy.hooks) {
        hooks
            .entry(*hook)
            .or_default()
            .extend(rules.iter().map(String::as_str));
    }
    for (Hook { chain, definition }, rules) in hooks {
        let rules = rules.join("\n");
        text += &format!("chain {chain} {{\ntype {definition}; policy accept\n{rules}\n}}\n");
    }
    text + "}\n"
}

/// Replaces the table, whatever it holds.
pub fn replace(main: &Rules) -> String {
    format!("add table inet {TABLE}\ndelete table inet {TABLE}\n") + &table(&[main], &[main])
}

/// Adds a copy ahead of whatever the table has.
pub fn add_ahead(staging: &Rules) -> String {
    let mut text = table(&[staging], &[]);
    for (hook, rules) in &staging.hooks {
        for rule in rules.iter().rev() {
            text += &format!("insert rule inet {TABLE} {} {rule}\n", hook.chain);
        }
    }
    text
}

/// Leaves the `existing` table with `copies` and nothing else. Only the sets of `kept`
/// keep their elements. Hooks stay, so that a packet which is under way during the commit cannot
/// slip between an old chain and a new one.
pub fn rewrite(existing: &Parts, copies: &[&Rules], kept: &Rules) -> String {
    let mut text = format!("flush table inet {TABLE}\n");
    let kept_sets: BTreeSet<_> = kept.sets.keys().map(|&id| kept.set(id)).collect();
    let is_wanted = |chain: &String| {
        let has = |copy: &&Rules| {
            copy.chains.contains_key(chain) || copy.hooks.keys().any(|it| it.chain == chain)
        };
        copies.iter().any(has)
    };
    // By handle, because others chose the names of some.
    for (_, handle) in existing.sets.iter().filter(|it| !kept_sets.contains(it.0)) {
        text += &format!("delete set inet {TABLE} handle {handle}\n");
    }
    for (_, handle) in existing.chains.iter().filter(|it| !is_wanted(it.0)) {
        text += &format!("delete chain inet {TABLE} handle {handle}\n");
    }
    text + &table(copies, copies)
}
