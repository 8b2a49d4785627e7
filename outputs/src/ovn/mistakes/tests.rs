use serde_json::{Value, json};

use super::*;
use crate::ovn::testing::{balancer, monitor, section};
use crate::testing::at;

/// Has a row for each of `rows`, and the VIP `203.0.113.N:80` for the Nth of `vips`.
fn replica(rows: &[u8], vips: &[&[u8]]) -> Replica {
    let row = |host: &u8| {
        (
            host.to_string(),
            json!({"initial": monitor(*host, "fabric", &[])}),
        )
    };
    let vip = |(vip, hosts): (u8, &&[u8])| {
        (
            vip.to_string(),
            json!({"initial": balancer("lb", vip, hosts)}),
        )
    };
    let mut replica = Replica::default();
    replica.take(json!({
        "Service_Monitor": Value::from_iter(rows.iter().map(row)),
        "Load_Balancer": Value::from_iter((1..).zip(vips).map(vip)),
    }));
    replica
}

/// A survey in which something else checks `198.18.0.200:80`.
fn survey() -> Survey {
    Survey::Done {
        checked_elsewhere: Arc::new([(Protocol::Tcp, ([198, 18, 0, 200], 80).into())].into()),
        unknown_zones: BTreeMap::new(),
    }
}

/// The warnings after `replica` has been searched at each of `times`.
fn after(
    mistakes: &mut Mistakes,
    replica: &Replica,
    survey: &Survey,
    times: &[u64],
) -> Vec<String> {
    mistakes.on_redefined();
    (times.iter()).for_each(|now| mistakes.search(replica, &[section("")], survey, at(*now)));
    mistakes.warnings.clone()
}

fn lasting(replica: &Replica, survey: &Survey) -> Vec<String> {
    after(&mut Mistakes::default(), replica, survey, &[0, 10])
}

#[test]
fn a_backend_without_a_row_is_named_only_if_its_vip_must_be_checked() {
    let named = Some("backend 198.18.0.3:80 of VIP 203.0.113.1:80 has no health check");
    let cases: [(&[&[u8]], _); 7] = [
        (&[&[1, 2, 3]], named),
        (&[&[1, 2, 3], &[1, 2, 3]], named),
        (&[&[1, 2, 3], &[1, 9]], named),
        (&[&[1, 2, 200]], None),
        (&[&[1, 2], &[8, 9]], None),
        (&[&[1, 2], &[1, 2, 9]], None),
        (&[&[1, 2, 3], &[1, 2, 9]], None),
    ];
    for (vips, expected) in cases {
        let warnings = lasting(&replica(&[1, 2], vips), &survey());
        assert_eq!(
            warnings.len(),
            expected.iter().len(),
            "{vips:?}: {warnings:?}"
        );
        assert!(
            expected.is_none_or(|it| warnings[0].contains(it)),
            "{warnings:?}"
        );
    }
}

#[test]
fn no_backend_is_said_to_lack_a_row_while_the_other_rows_are_unknown() {
    let replica = replica(&[1], &[&[1, 2]]);
    assert_eq!(lasting(&replica, &Survey::Pending), [""; 0]);
    let warnings = lasting(&replica, &Survey::Failed("too many".into()));
    assert!(warnings.len() == 1 && warnings[0].ends_with("cannot be read: too many"));
}

#[test]
fn a_mistake_is_named_once_it_has_lasted_and_until_it_is_mended() {
    let (wrong, right) = (replica(&[1], &[]), replica(&[1], &[&[1]]));
    let mut mistakes = Mistakes::default();
    let steps = [
        (&wrong, 0),
        (&wrong, 9),
        (&right, 10),
        (&wrong, 11),
        (&wrong, 20),
        (&wrong, 21),
        (&right, 22),
    ];
    let counts = steps.map(|(replica, now)| after(&mut mistakes, replica, &survey(), &[now]).len());
    assert_eq!(counts, [0, 0, 0, 0, 0, 1, 0]);
}

#[test]
fn many_mistakes_of_one_kind_hide_none_of_another() {
    let warnings = lasting(&replica(&[1, 99], &[&Vec::from_iter(1..=9)]), &survey());
    assert_eq!(warnings.len(), SHOWN_OF_A_KIND + 2);
    assert!(warnings[5].contains("backend 198.18.0.99:80 is behind no VIP"));
    assert!(warnings[6].ends_with("3 more such mistakes"));
}
