//! How keys are spelled, without the fleet's prefix.

use evpulse_engine::fleet::Key;
use evpulse_engine::vip::VipId;

/// `None` for a key that is not one of ours.
pub fn parse(text: &[u8]) -> Option<Key> {
    let mut parts = text.split(|&byte| byte == b'/');
    let kind = parts.next()?;
    let mut names = parts.map(|part| form_urlencoded::parse(part).next());
    let mut name = || Some(names.next()??.0.into_owned());
    let key = match kind {
        b"epoch" => Key::Epoch,
        b"hosts" => Key::Host(name()?),
        b"sources" => Key::Source(name()?, name()?),
        b"writers" => Key::Writer(name()?),
        b"pools" => Key::Pool(name()?.into()),
        b"votes" => Key::Ballot(name()?.into(), name()?),
        b"drains" => Key::Drain(name()?.into(), name()?),
        b"announcers" => Key::Announcer(name()?),
        b"vips" => Key::Vip(VipId {
            tenant: name()?.into(),
            address: name()?.parse().ok()?,
        }),
        b"routes" => Key::Routes(name()?),
        _ => return None,
    };
    // Two spellings of one key would be taken for each other.
    (spell(&key).as_bytes() == text).then_some(key)
}

pub fn spell(key: &Key) -> String {
    let (kind, names): (_, &[&str]) = match key {
        Key::Epoch => ("epoch", &[]),
        Key::Host(host) => ("hosts", &[host]),
        Key::Source(vni, part) => ("sources", &[vni, part]),
        Key::Writer(output) => ("writers", &[output]),
        Key::Pool(pool) => ("pools", &[pool]),
        Key::Ballot(pool, host) => ("votes", &[pool, host]),
        Key::Drain(pool, host) => ("drains", &[pool, host]),
        Key::Announcer(host) => ("announcers", &[host]),
        Key::Routes(host) => ("routes", &[host]),
        Key::Vip(id) => ("vips", &[&id.tenant, &id.address.to_string()]),
    };
    names.iter().fold(kind.to_owned(), |text, name| {
        let escaped: String = form_urlencoded::byte_serialize(name.as_bytes()).collect();
        format!("{text}/{}", escaped.replace("%3A", ":"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_survives_as_a_key() {
        let key = Key::Ballot("a/b =&+%3A: é".into(), "hv1".into());
        assert_eq!(parse(spell(&key).as_bytes()), Some(key));
        for text in ["vips/blue/2001:db8::1", "announcers/hv1", "routes/hv1"] {
            assert_eq!(parse(text.as_bytes()).map(|it| spell(&it)).unwrap(), text);
        }
        let misspelt = ["vips/blue/2001:DB8::1", "vips/blue/web", "hosts/%61"];
        for foreign in ["", "hosts", "hosts/", "hosts/a/b", "other/a"]
            .into_iter()
            .chain(misspelt)
        {
            assert_eq!(parse(foreign.as_bytes()), None, "{foreign}");
        }
    }
}
