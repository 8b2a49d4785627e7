//! Single values, as people write them. What has one meaning is taken; what has two is refused.

use std::borrow::Cow;
use std::fmt::Display;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use evpulse_engine::{Mac, Vni};

use crate::error::{Fault, quoted};
use crate::limits::{MAX_ITEMS, MAX_NAME_BYTES};
use crate::node::Value;

/// `IFNAMSIZ`, less the terminator.
const MAX_INTERFACE_BYTES: usize = 15;

pub(crate) fn expected(what: &str, found: &Value<'_>) -> Fault {
    Fault::new(match found {
        Value::Oversized => format!("a list or a table has at most {MAX_ITEMS} items"),
        _ => format!("expected {what}, found {}", found.kind()),
    })
}

/// Text without the spaces around it. `what` describes it to someone who gave something else.
pub(crate) fn text<'a>(value: Value<'a>, what: &str) -> Result<Cow<'a, str>, Fault> {
    match value {
        Value::Text(Cow::Borrowed(text)) => Ok(trim(text).into()),
        Value::Text(Cow::Owned(text)) => Ok(trim(&text).to_owned().into()),
        other => Err(expected(what, &other)),
    }
}

/// Text with the spaces around it, for where they count.
pub(crate) fn exact_text(value: Value<'_>) -> Result<Cow<'_, str>, Fault> {
    match value {
        Value::Text(text) => Ok(text),
        other => Err(expected("text in quotes", &other)),
    }
}

/// Takes a number, `true` or `false` as the text that spells it.
pub(crate) fn as_text(value: Value<'_>) -> Value<'_> {
    match value {
        Value::Number(number) => Value::Text(number),
        Value::Bool(flag) => Value::Text(flag.to_string().into()),
        other => other,
    }
}

/// Copying from a web page or a chat brings zero-width spaces along.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}'))
}

/// Text that is safe to put in a log or on a terminal.
pub(crate) fn label(value: Value<'_>) -> Result<String, Fault> {
    let text = text(value, "text in quotes")?;
    // The ranges are the line separators and the overrides of writing direction.
    let unprintable =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let cause = if text.len() > MAX_NAME_BYTES {
        format!("is longer than {MAX_NAME_BYTES} bytes")
    } else if text.contains(unprintable) {
        "has a control character".to_owned()
    } else {
        return Ok(text.into_owned());
    };
    Err(Fault::new(format!("{} {cause}", quoted(&text))))
}

pub(crate) fn name(value: Value<'_>) -> Result<String, Fault> {
    Some(label(value)?)
        .filter(|name| !name.is_empty())
        .ok_or_else(|| Fault::new("a name cannot be empty"))
}

pub(crate) fn path(value: Value<'_>) -> Result<PathBuf, Fault> {
    let path = PathBuf::from(name(value)?);
    match path.is_absolute() {
        true => Ok(path),
        false => Err(Fault::new(format!("{path:?} is not an absolute path"))),
    }
}

pub(crate) fn interface(value: Value<'_>) -> Result<String, Fault> {
    let name = name(value)?;
    // The kernel forbids the first three, and nftables gives the rest a meaning.
    let forbidden = |c: char| c.is_whitespace() || "/:\"\\*".contains(c);
    if name.len() > MAX_INTERFACE_BYTES || name.contains(forbidden) {
        let help = format!(
            "give each interface's exact name: at most {MAX_INTERFACE_BYTES} bytes, \
             with no space and none of / : \" \\ *"
        );
        return Err(Fault::new(format!("{name:?} is not an interface name")).help(help));
    }
    Ok(name)
}

pub(crate) fn keyword<T: Copy>(
    words: &[(&str, T)],
) -> impl Fn(Value<'_>) -> Result<T, Fault> + Copy {
    move |value| {
        let known: Vec<&str> = words.iter().map(|(word, _)| *word).collect();
        let choice = format!("one of {}", known.join(", "));
        let text = text(value, &choice)?;
        let found = words.iter().find(|it| it.0.eq_ignore_ascii_case(&text));
        found.map(|(_, meaning)| *meaning).ok_or_else(|| {
            Fault::new(format!("{} is not {choice}", quoted(&text))).guess(&text, &known)
        })
    }
}

pub(crate) fn flag(value: Value<'_>) -> Result<bool, Fault> {
    match value {
        Value::Bool(flag) => Ok(flag),
        other => keyword(&[("true", true), ("false", false)])(other),
    }
}

/// A whole number in `range`. Templates and other languages also write it as `"80"` or `80.0`.
pub(crate) fn integer<T>(range: RangeInclusive<T>) -> impl Fn(Value<'_>) -> Result<T, Fault>
where
    T: TryFrom<i128> + PartialOrd + Display,
{
    move |value| {
        let what = || format!("a whole number from {} to {}", range.start(), range.end());
        let (Value::Number(written) | Value::Text(written)) = &value else {
            return Err(expected(&what(), &value));
        };
        let written = trim(written);
        let number = written
            .strip_suffix(".0")
            .unwrap_or(written)
            .parse::<i128>();
        let number = number.ok().and_then(|number| T::try_from(number).ok());
        number
            .filter(|number| range.contains(number))
            .ok_or_else(|| Fault::new(format!("{} is not {}", quoted(written), what())))
    }
}

pub(crate) fn port(value: Value<'_>) -> Result<u16, Fault> {
    integer(1..=u16::MAX)(value)
}

pub(crate) fn vni(value: Value<'_>) -> Result<Vni, Fault> {
    Vni::new(integer(1..=0x00ff_ffff)(value)?).map_err(|error| Fault::new(error.to_string()))
}

/// A MAC that one station can own.
pub(crate) fn mac(value: Value<'_>) -> Result<Mac, Fault> {
    const EXAMPLE: &str = "a MAC address like \"02:65:76:00:00:01\"";
    let text = text(value, EXAMPLE)?;
    let cause = match text.parse::<Mac>() {
        Ok(mac) if mac.is_unicast() => return Ok(mac),
        Ok(Mac::ZERO) => "is all zeros",
        Ok(_) => "is a multicast MAC",
        Err(_) => return Err(Fault::new(format!("{} is not {EXAMPLE}", quoted(&text)))),
    };
    Err(Fault::new(format!("{text} {cause}"))
        .help("use a unicast MAC, whose first byte is even, such as 02:65:76:00:00:01"))
}

/// An IP address that one station can own.
pub(crate) fn ip(value: Value<'_>) -> Result<IpAddr, Fault> {
    parse_ip(&text(value, "an IP address in quotes")?)
}

fn parse_ip(text: &str) -> Result<IpAddr, Fault> {
    let inside = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let text = trim(inside.unwrap_or(text));
    let ip: IpAddr = text.parse().map_err(|_| not_an_ip(text))?;
    let kind = match ip {
        _ if ip.is_multicast() => "a multicast",
        _ if ip.is_unspecified() => "the unspecified",
        _ if ip.is_loopback() => "a loopback",
        IpAddr::V4(ip) if ip.is_broadcast() => "the broadcast",
        _ if ip.to_canonical() != ip => {
            return Err(
                Fault::new(format!("{ip} is an IPv4 address written as IPv6"))
                    .help(format!("write {}", ip.to_canonical())),
            );
        }
        _ => return Ok(ip),
    };
    Err(Fault::new(format!("{ip} is {kind} address"))
        .help("use a unicast address in the tenant's network"))
}

fn not_an_ip(text: &str) -> Fault {
    let fault = Fault::new(format!("{} is not an IP address", quoted(text)));
    let padded = |part: &str| part.len() > 1 && part.starts_with('0');
    if text.contains('/') {
        fault.help("leave out the prefix length or the scheme")
    } else if text.contains('%') {
        fault.help("leave out the zone: the tenant decides the link")
    } else if text.contains(':') {
        fault
    } else if text.contains(char::is_alphabetic) {
        fault.help("host names are not looked up; write the address")
    } else if text.split('.').any(padded) {
        fault.help("leave out leading zeros, which some programs read as octal")
    } else {
        fault
    }
}

/// An IP address and a port.
pub(crate) fn endpoint(value: Value<'_>) -> Result<SocketAddr, Fault> {
    let text = text(value, "an address and port like \"198.18.0.11:80\"")?;
    let Some((host, port_text)) = text.rsplit_once(':').filter(|_| !text.ends_with(']')) else {
        let example = SocketAddr::new(parse_ip(&text)?, 80);
        return Err(Fault::new(format!("{} has no port", quoted(&text)))
            .help(format!("write it like \"{example}\"")));
    };
    let host = trim(host);
    let is_ipv6 = |text: &str| text.parse::<Ipv6Addr>().is_ok();
    if is_ipv6(host) || is_ipv6(&text) {
        let example = if is_ipv6(host) && port_text.parse::<u16>().is_ok() {
            format!("[{host}]:{port_text}")
        } else {
            format!("[{text}]:80")
        };
        let cause = "is ambiguous: an IPv6 address needs brackets, and a port after them";
        return Err(Fault::new(format!("{} {cause}", quoted(&text)))
            .help(format!("write it like \"{example}\"")));
    }
    let ip = parse_ip(host)?;
    let port = port(Value::Text(port_text.into())).map_err(|fault| fault.of("port"))?;
    Ok(SocketAddr::new(ip, port))
}
