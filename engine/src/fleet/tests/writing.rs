use super::{RECORD_BYTES, record, stored, unreadable};
use crate::fleet::writer::RecordWriter;
use crate::fleet::{Key, Mirror};
use crate::{Pool, Source, Time, Vni};

/// Lets `writer`, whose lease is `lease`, write until it is content. Gives how often it wrote.
fn work(writer: &mut RecordWriter, lease: i64, mirror: &mut Mirror) -> usize {
    let mut count = 0;
    loop {
        let mut writes = writer.pool_writes(&"web".into(), mirror, lease, true);
        writes.extend(writer.host_writes(mirror, lease, true, Time::ZERO).concat());
        if writes.is_empty() {
            return count;
        }
        count += writes.len();
        assert!(count < 100, "it goes on writing {writes:?}");
        for write in writes {
            mirror.apply(write.key, write.record.map(|it| stored(it, write.lease)));
        }
    }
}

fn writer(name: &str, edit: fn(&mut Pool)) -> RecordWriter {
    let mut writer = RecordWriter::new(name, |_, _| RECORD_BYTES);
    writer.declared.host.installation = name.into();
    writer.declared.host.outputs.insert("ovn".into());
    writer.declared.observers = 3;
    writer.declare("web".into(), Some(record(edit).pool.clone()));
    writer
}

fn author(mirror: &Mirror) -> Option<&str> {
    mirror
        .get(&Key::Pool("web".into()))?
        .pool()?
        .host
        .as_deref()
}

#[test]
fn a_pool_follows_one_host_while_that_lives_and_goes_with_the_last() {
    let mirror = &mut Mirror::default();
    let mut one = writer("hv1", |_| {});
    let mut two = writer("hv2", |pool| pool.checks[0].rise = 5);
    assert_eq!(work(&mut one, 1, mirror), 3);
    assert_eq!(work(&mut two, 2, mirror), 1);
    assert_eq!(
        (work(&mut one, 1, mirror), author(mirror)),
        (0, Some("hv1"))
    );
    mirror.apply(Key::Host("hv1".into()), None);
    work(&mut two, 2, mirror);
    assert_eq!(author(mirror), Some("hv2"));
    two.declare("web".into(), None);
    work(&mut two, 2, mirror);
    assert!(mirror.pool_names().is_empty());
}

#[test]
fn a_host_whose_output_fails_leaves_it_to_one_where_it_works() {
    let (mirror, key) = (&mut Mirror::default(), Key::Writer("ovn".into()));
    let (mut sound, mut broken) = (writer("hv1", |_| {}), writer("hv2", |_| {}));
    broken.declared.host.failing.insert("ovn".into());
    work(&mut sound, 1, mirror);
    mirror.apply(key.clone(), None);
    work(&mut broken, 2, mirror);
    assert!(mirror.get(&key).is_none());
    mirror.apply(Key::Host("hv1".into()), None);
    work(&mut broken, 2, mirror);
    assert_eq!(mirror.get(&key).unwrap().meta.lease, 2);
}

#[test]
fn a_record_that_cannot_be_read_is_left_alone() {
    let (mirror, key) = (&mut Mirror::default(), Key::Pool("web".into()));
    mirror.apply(key.clone(), Some(unreadable(14)));
    work(&mut writer("hv1", |_| {}), 1, mirror);
    assert_eq!(mirror.get(&key).unwrap().bytes, 14);
}

#[test]
fn a_source_that_shares_one_address_with_another_is_not_claimed() {
    let mirror = &mut Mirror::default();
    let vni = Vni::new(10100).unwrap();
    let holders = [1, 2].map(|number| {
        let mut writer = writer(&format!("hv{number}"), |_| {});
        let source = Source {
            mac: format!("02:65:76:00:00:0{number}").parse().unwrap(),
            ipv4: Some([198, 18, 0, 250].into()),
            ipv6: None,
        };
        writer.declared.sources.insert(vni, source);
        work(&mut writer, number, mirror);
        writer.claims[&vni].other_holder.clone()
    });
    assert_eq!(holders, [None, Some("hv1".into())]);
    assert_eq!(mirror.sources().count(), 2);
}

#[test]
fn a_pool_waits_until_the_fleet_has_room() {
    let (mirror, mut writer) = (&mut Mirror::default(), writer("hv1", |_| {}));
    let key = Key::Writer("junk".into());
    mirror.apply(key.clone(), Some(unreadable(112 << 20)));
    work(&mut writer, 1, mirror);
    assert!(author(mirror).is_none() && writer.without_room["web"].contains("over 112 MiB"));
    mirror.apply(key, None);
    work(&mut writer, 1, mirror);
    assert!(writer.without_room.is_empty() && author(mirror) == Some("hv1"));
}
