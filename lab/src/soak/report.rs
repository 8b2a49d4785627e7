//! The soak's figures, as Markdown.

use super::census::Trend;
use super::referee::{Score, bound};
use super::truth::Condition;

pub fn markdown(score: &Score, trends: &[Trend]) -> String {
    let share = 100.0 * score.judged.as_secs_f64() / score.watched.as_secs_f64().max(1.0);
    let mut lines = vec![
        "| Result | Count |\n|---|---|".to_owned(),
        format!("| False ups | {} |", score.false_ups),
        format!("| False downs | {} |", score.false_downs),
        format!("| Late, with an excuse | {} |", score.excused),
        format!("| Time with only one right answer | {share:.0}% |"),
        "\n| Event | Count | Median, ms | 99%, ms | Worst, ms | Bound, ms |".into(),
        "|---|---|---|---|---|---|".into(),
    ];
    for (&condition, delays) in &score.delays {
        let Some((name, bound)) = name(condition).zip(bound(condition)) else {
            continue;
        };
        let mut delays = delays.clone();
        delays.sort_unstable();
        let (count, bound) = (delays.len(), bound.as_millis());
        let [median, high, worst] =
            [50, 99, 100].map(|rank| delays[(count * rank).div_ceil(100) - 1].as_millis());
        lines.push(format!(
            "| {name} | {count} | {median} | {high} | {worst} | {bound} |"
        ));
    }
    lines.push("\n| At rest | First | Most | Last | Grew |\n|---|---|---|---|---|".into());
    for trend in trends {
        let Trend {
            name,
            first,
            most,
            last,
            grew,
        } = trend;
        let grew = grew.map_or("too short to tell", |grew| if grew { "yes" } else { "no" });
        lines.push(format!("| {name} | {first} | {most} | {last} | {grew} |"));
    }
    lines.join("\n") + "\n"
}

fn name(condition: Condition) -> Option<&'static str> {
    Some(match condition {
        Condition::Withdrawn => "Its route is withdrawn",
        Condition::Closed => "Its port closes",
        Condition::Silent => "It falls silent",
        Condition::Moved => "It moves, and its route does not",
        Condition::HostCut => "Its host's link is cut",
        Condition::CheckerCut => "The checking host's link is cut",
        Condition::Healthy => "It heals, or is new",
        Condition::Unsettled => return None,
    })
}
