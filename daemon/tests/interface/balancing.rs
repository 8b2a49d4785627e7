//! The keys `announce`, `balance`, `min_healthy` and `backup`.

use evpulse_config::limits::MAX_ANNOUNCED;
use evpulse_config::{pool_json, restore_pool};
use evpulse_engine::{Balance, MinHealthy};

use crate::{BLUE, WEB, assert_refused, valid};

const NFTABLES: &str = "output.nftables = {}\n";
const PAIR: &str = "backends = ['198.18.0.11:80', { address = '198.18.0.12:80', backup = true }]\n";

/// Six lines.
fn announcing(name: &str, tenant: &str, frontend: &str) -> String {
    format!(
        "[[pool]]\nname = '{name}'\ntenant = '{tenant}'\nbackends = []\n\
         frontends = ['{frontend}']\nannounce = true\n"
    )
}

#[test]
fn the_keys_reach_the_pool_and_come_back_from_its_record() {
    for (written, min_healthy) in [
        ("2", MinHealthy::Count(2)),
        ("'2'", MinHealthy::Count(2)),
        ("'50%'", MinHealthy::Percent(50)),
        ("' 100 % '", MinHealthy::Percent(100)),
    ] {
        let keys = "frontends = ['203.0.113.10:80']\nannounce = true\nbalance = 'source-ip-port'";
        let text = format!("{NFTABLES}{BLUE}{WEB}{PAIR}{keys}\nmin_healthy = {written}");
        let pool = valid(text).pools.remove(0);
        assert!(pool.announce && pool.backends[1].backup && !pool.backends[0].backup);
        assert_eq!(
            (pool.balance, pool.min_healthy),
            (Balance::SourceIpPort, min_healthy)
        );
        let restored = restore_pool(&pool_json(&pool), "record").unwrap();
        assert_eq!((&restored.object, restored.unknown_keys.len()), (&*pool, 0));
    }
}

#[test]
fn a_record_leaves_the_keys_out_at_their_defaults() {
    let keys = "announce = false\nbalance = 'random'\nmin_healthy = 1";
    let backends = "backends = [{ address = '198.18.0.11:80', backup = false }]";
    let json = pool_json(&valid(format!("{BLUE}{WEB}{backends}\n{keys}")).pools[0]);
    for key in ["announce", "balance", "min_healthy", "backup"] {
        assert!(!json.contains(key), "{json}");
    }
}

#[test]
fn a_bad_value_is_refused() {
    for (key, cause) in [
        ("balance = 'source_ip'", "did you mean \"source-ip\"?"),
        ("balance = 'leastconn'", "not one of random, source-ip"),
        ("min_healthy = 0", "not a count from 1"),
        ("min_healthy = 0.5", "or a share from \"1%\""),
        ("min_healthy = '0%'", "or a share from \"1%\""),
        ("min_healthy = '101%'", "or a share from \"1%\""),
        ("min_healthy = [1]", "found a list"),
        (
            "min_healthy = 3",
            "never be met: the pool has 2 enabled IPv4",
        ),
        ("announce = true", "no frontend to announce"),
    ] {
        assert_refused(format!("{NFTABLES}{BLUE}{WEB}{PAIR}{key}"), 11, cause);
    }
}

#[test]
fn a_count_must_be_within_reach_of_the_enabled_backends_of_each_family() {
    let blue = BLUE.replace("250\"", "250\", \"2001:db8::250\"");
    for (backends, cause) in [
        ("", "has no backend"),
        (
            "'10.0.0.1:1', { address = '10.0.0.2:1', enabled = false }",
            "1 enabled IPv4 backend;",
        ),
        (
            "'10.0.0.1:1', '10.0.0.2:1', '[2001:db8::1]:1'",
            "1 enabled IPv6 backend;",
        ),
    ] {
        assert_refused(
            format!("{blue}{WEB}min_healthy = 2\nbackends = [{backends}]"),
            9,
            cause,
        );
    }
    let mistyped = "min_healthy = 2\nbackends = ['10.0.0.1:1', '10.0.0.2']";
    assert_refused(format!("{BLUE}{WEB}{mistyped}"), 10, "has no port");
}

#[test]
fn an_announced_address_is_unicast_and_used_for_nothing_else() {
    for (frontend, cause) in [
        ("169.254.0.1:80", "link-local"),
        ("[fe80::1]:80", "link-local"),
        ("0.0.0.1:80", "in 0.0.0.0/8"),
        ("224.0.0.1:80", "multicast"),
        ("198.18.0.250:80", "belongs to the source"),
        ("198.18.0.241:80", "snat"),
        ("198.18.0.12:443", "it is a backend of pool \"web\""),
    ] {
        let vip = announcing("vip", "blue", frontend);
        let text = format!("{NFTABLES}{BLUE}snat = ['198.18.0.241']\n{WEB}{PAIR}{vip}");
        assert_refused(text, 16, cause);
    }
    let vip = announcing("vip", "blue", "198.18.0.11:443");
    let cause = "198.18.0.11 is announced by pool \"vip\"";
    assert_refused(format!("{NFTABLES}{BLUE}{vip}{WEB}{PAIR}"), 16, cause);
    let own = format!("{WEB}{PAIR}frontends = ['198.18.0.11:443']\n");
    valid(format!("{NFTABLES}{BLUE}{own}"));
    assert_refused(
        format!("{NFTABLES}{BLUE}{own}announce = true"),
        11,
        "is a backend of",
    );
}

#[test]
fn one_tenant_of_an_l3vni_announces_an_address() {
    let red = BLUE
        .replace("blue", "red")
        .replace("10100", "10200")
        .replace("250", "251");
    let pools =
        announcing("a", "blue", "203.0.113.1:80") + &announcing("b", "red", "203.0.113.1:81");
    valid(format!("{NFTABLES}{BLUE}{red}{pools}"));
    let text = format!("{NFTABLES}{BLUE}l3vni = 5000\n{red}l3vni = 5000\n{pools}");
    assert_refused(text, 24, "already announced in tenant \"blue\"");
}

#[test]
fn a_file_that_announces_needs_an_output_that_balances() {
    let rest = BLUE.to_owned() + &announcing("web", "blue", "203.0.113.10:80");
    valid(format!("output.haproxy = {{}}\n{rest}"));
    assert_refused(
        format!("output.octavia = {{}}\n{rest}"),
        12,
        "add [output.nftables] or",
    );
}

#[test]
fn a_host_announces_no_more_addresses_than_the_limit() {
    let pool = |n: usize, port| {
        announcing(
            &format!("p{n}-{port}"),
            "blue",
            &format!("[2001:db8::1:{n:x}]:{port}"),
        )
    };
    let full: String = (0..MAX_ANNOUNCED).map(|n| pool(n, 80)).collect();
    valid(format!("{NFTABLES}{BLUE}{full}{}", pool(0, 443)));
    let over = format!("{NFTABLES}{BLUE}{full}{}", pool(MAX_ANNOUNCED, 80));
    assert_refused(
        over,
        8 + 6 * MAX_ANNOUNCED,
        "1025 addresses, and the limit is 1024",
    );
}

#[test]
fn a_balance_that_no_output_honours_gets_a_warning() {
    let frontends = "frontends = ['203.0.113.10:80']";
    for (output, frontends, remedy) in [
        ("nftables", frontends, None),
        (
            "nftables",
            "",
            Some("needs frontends and [output.nftables]"),
        ),
        ("haproxy", frontends, Some("`balance source`")),
    ] {
        let keys = format!("balance = 'source-ip'\n{frontends}");
        let config = valid(format!("output.{output} = {{}}\n{BLUE}{WEB}{PAIR}{keys}"));
        let warning = config.host.balance_warning(&config.pools[0]);
        assert_eq!(warning.is_some(), remedy.is_some(), "{warning:?}");
        assert!(
            warning
                .zip(remedy)
                .is_none_or(|(warning, remedy)| warning.contains(remedy))
        );
    }
}

#[test]
fn backup_in_a_pool_shows_the_form_for_a_backend() {
    let text = format!("{BLUE}{WEB}backends = []\nbackup = true");
    let line = text.lines().count();
    assert_refused(
        text,
        line,
        r#"{ address = "198.18.0.12:80", backup = true }"#,
    );
}

#[test]
fn haproxy_takes_no_backup_whose_primaries_are_all_of_the_other_family() {
    const HAPROXY: &str = "output.haproxy = {}\n";
    let pool = |primaries| {
        let backup = "{ address = '[2001:db8:100::12]:80', backup = true }";
        let blue = "[[tenant]]\nname = 'blue'\nvni = 10100\nsource_mac = '02:65:76:00:00:01'\n\
            source_ips = ['198.18.0.250', '2001:db8:100::250']\n";
        format!("{blue}{WEB}backends = [{primaries} {backup}]")
    };
    let (stray, cause) = (pool("'198.18.0.11:80',"), "would always serve");
    assert_refused(
        format!("{HAPROXY}{stray}"),
        stray.lines().count() + 1,
        cause,
    );
    valid(format!(
        "{NFTABLES}{HAPROXY}{stray}\nfrontends = ['203.0.113.10:80']"
    ));
    valid(format!("{HAPROXY}{}", pool("")));
    let both = pool("'198.18.0.11:80', '[2001:db8:100::11]:80',");
    let host = valid(format!("{HAPROXY}{both}")).host;
    let from_elsewhere = valid(stray).pools.remove(0);
    assert!(
        host.pool_warnings(&from_elsewhere)
            .any(|it| it.contains(cause))
    );
}
