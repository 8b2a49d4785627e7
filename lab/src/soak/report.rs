//! The soak's figures, as Markdown.

use super::bounds::bound;
use super::lab_state::Condition;
use super::resource_counts::Trend;
use super::results::{Failure, SoakResults};

pub fn markdown(results: &SoakResults, trends: &[Trend]) -> String {
    let mut lines = vec!["| Result | Count |\n|---|---|".to_owned()];
    lines.extend(Failure::ALL.map(|it| format!("| {} | {} |", it.name(), results.count(it))));
    let decided = results.decided_backend_time.as_secs_f64();
    let share = 100.0 * decided / results.backend_time.as_secs_f64().max(1.0);
    let connections = &results.connections;
    lines.extend([
        format!(
            "| Right only with an allowance | {} |",
            results.needed_allowance
        ),
        format!(
            "| Time in long stalls | {:.1} s |",
            results.long_stalls.as_secs_f64()
        ),
        format!("| Time with only one right answer | {share:.0}% |"),
        format!("| Reasons checked | {} |", results.reasons_checked),
        format!("| Connections answered | {} |", connections.answered),
        format!(
            "| Of those, by a backend that had to | {} |",
            connections.answered_as_required
        ),
        format!(
            "| Connections that failed at a backend | {} |",
            connections.failed
        ),
        format!(
            "| Connections sent to no backend | {} |",
            connections.not_forwarded
        ),
        "\n| Event | Count | Median, ms | 99%, ms | Worst, ms | Bound, ms |".into(),
        "|---|---|---|---|---|---|".into(),
    ]);
    for (&condition, delays) in &results.delays {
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
