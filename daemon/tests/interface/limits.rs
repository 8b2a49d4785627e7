//! Each limit, from just within to just beyond.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Output};

use evpulse_config::limits::{MAX_CONFIG_BYTES, MAX_ITEMS, MAX_MONITORS, MAX_TENANTS};
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::{BLUE, Folder, assert_refused, valid};

/// Five lines: a pool of `count` backends on port 80.
fn pool(name: &str, count: u32, check: &str) -> String {
    let backend = |index| format!("'{}:80',", Ipv4Addr::from(0x0a00_0001 + index));
    let backends: String = (0..count).map(backend).collect();
    format!(
        "[[pool]]\nname = '{name}'\ntenant = 'blue'\nbackends = [{backends}]\ncheck = {{ {check} }}\n"
    )
}

/// Five lines.
fn tenant(vni: usize) -> String {
    BLUE.replace("10100", &vni.to_string())
        .replace("blue", &format!("t{vni}"))
}

/// `evpulse validate`, which aborts if it asks for more memory than this.
fn validate_command(mebibytes: u64, config: &Path) -> Command {
    let mut command = Command::new("prlimit");
    command.arg(format!("--data={}", mebibytes << 20));
    command.args([
        "--core=0",
        env!("CARGO_BIN_EXE_evpulse"),
        "validate",
        "--config",
    ]);
    command.arg(config);
    command
}

#[track_caller]
fn assert_refused_within(mebibytes: u64, config: &Path, causes: &[&str]) {
    assert_refusal(
        &validate_command(mebibytes, config).output().unwrap(),
        causes,
    );
}

#[track_caller]
fn assert_refusal(output: &Output, causes: &[&str]) {
    let error = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{error}");
    assert!(causes.iter().all(|cause| error.contains(cause)), "{error}");
}

#[test]
fn a_quota_counts_distinct_probe_streams() {
    let start = format!("{BLUE}max_monitors = 3\n{}", pool("a", 3, ""));
    let shared = [
        pool("b", 3, ""),
        pool("c", 3, "port = 80"),
        pool("d", 9, "type = 'none'"),
    ];
    assert_eq!(valid(start.clone() + &shared.concat()).pools.len(), 4);
    for extra in [
        pool("b", 4, ""),
        pool("b", 1, "port = 81"),
        pool("b", 1, "rise = 9"),
    ] {
        assert_refused(
            start.clone() + &extra,
            13,
            "4 monitors, and its max_monitors is 3",
        );
    }
}

#[test]
fn the_probe_rate_of_this_hosts_tenants_is_held_to_max_rate() {
    let config = |owner, count| {
        let pool = pool("a", count, "interval = '30ms'");
        format!("name = 'hv1'\ndataplane.max_rate = 100\n{BLUE}owner = '{owner}'\n{pool}")
    };
    assert_eq!(valid(config("hv1", 3)).pools.len(), 1);
    assert_refused(
        config("hv1", 4),
        10,
        "134 probes a second, and max_rate is 100",
    );
    assert_eq!(valid(config("hv2", 4)).tenants[0].source, None);
}

#[test]
fn tenants_are_limited() {
    let most: String = (1..=MAX_TENANTS).map(tenant).collect();
    assert_eq!(valid(&most).tenants.len(), 4096);
    let folder = Folder::new();
    let path = folder.write("a.toml", most + &tenant(5000));
    let place = format!("a.toml:{}:", 4096 * 5 + 2);
    assert_refused_within(64, &path, &["4097 tenants, and the limit is 4096", &place]);
}

#[test]
fn monitors_are_limited() {
    let most = pool("a", MAX_MONITORS, "interval = '10s'");
    let folder = Folder::new();
    let path = folder.write("a.toml", format!("{BLUE}{most}{}", pool("b", 1, "")));
    // The blame falls on the second pool, so the first was within the limit.
    let causes = ["1048577 monitors, and the limit is 1048576", "a.toml:12:"];
    assert_refused_within(512, &path, &causes);
}

#[test]
fn the_size_limit_covers_included_files_and_endless_ones() {
    let folder = Folder::new();
    let main = folder.write("main.toml", "include = 'big.toml'");
    let big = File::create(folder.write("big.toml", "")).unwrap();
    big.set_len(MAX_CONFIG_BYTES as u64).unwrap();
    assert_refused_within(32, &main, &["larger than 128 MiB", "big.toml"]);
    assert_refused_within(300, Path::new("/dev/zero"), &["larger than 128 MiB"]);
}

#[test]
fn problems_beyond_the_limit_are_only_counted() {
    let folder = Folder::new();
    let keys: String = (0..50_000).map(|key| format!("k{key} = 1\n")).collect();
    assert_refused_within(
        64,
        &folder.write("a.toml", keys),
        &["50000 problems, 40 shown"],
    );
}

#[test]
fn frontends_and_ingress_interfaces_do_not_multiply() {
    // Tenants 1 and 2 share their frontends. 3 has the interfaces of 1, and 4 those of 2.
    let one = |vni, interface: &str, port| {
        let ingress: String = (0..2000).map(|n| format!("'{interface}{n}',")).collect();
        let vip = |n: u32| format!("'{}:{port}',", Ipv4Addr::from(0x0a00_0001 + n));
        let frontends: String = (0..2000).map(vip).collect();
        format!(
            "{}ingress = [{ingress}]\n[[pool]]\nname = 'p{vni}'\ntenant = 't{vni}'\n\
             backends = []\nfrontends = [{frontends}]\n",
            tenant(vni)
        )
    };
    let tenants = [
        one(1, "a", 80),
        one(2, "b", 80),
        one(3, "a", 81),
        one(4, "b", 82),
    ]
    .concat();
    let folder = Folder::new();
    let path = folder.write("a.toml", format!("[output.nftables]\n{tenants}"));
    let output = validate_command(32, &path).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn the_checks_of_one_port_are_limited() {
    let timed = |n: usize| pool(&format!("p{n}"), 1, &format!("interval = '{}ms'", 1000 + n));
    let most = BLUE.to_owned() + &(0..256).map(timed).collect::<String>();
    let others = pool("same", 1, "") + &pool("apart", 1, "port = 81, rise = 9");
    assert_eq!(valid(most.clone() + &others).pools.len(), 258);
    let cause = "10.0.0.1:80 would have more than 256 different checks";
    assert_refused(most + &timed(256), 5 + 256 * 5 + 2, cause);
}

#[test]
fn toml_that_would_take_too_much_memory_is_not_parsed() {
    let folder = Folder::new();
    let dotted = format!("k{} = 1\n", ".a".repeat(70));
    for text in [dotted.repeat(14_000), "[[a]]\n".repeat(600_000)] {
        let causes = ["more than 1 GiB of memory", "write it as JSON"];
        assert_refused_within(32, &folder.write("a.toml", text), &causes);
    }
}

#[test]
fn long_toml_with_an_error_in_every_byte_gets_its_first() {
    let folder = Folder::new();
    let path = folder.write("a.toml", format!("\n#{}", "\x01".repeat(1 << 20)));
    assert_refused_within(32, &path, &["invalid comment character", "a.toml:2:2"]);
}

#[test]
fn a_list_or_a_table_is_limited() {
    let folder = Folder::new();
    let list = format!("{{\"pool\": [{}1]}}", "1,".repeat(MAX_ITEMS));
    let table = format!("{{{}\"\":1}}", "\"\":1,".repeat(MAX_ITEMS));
    for text in [list, table] {
        assert_refused_within(
            128,
            &folder.write("a.json", text),
            &["at most 1048576 items"],
        );
    }
}

#[test]
fn reading_stops_when_problems_are_no_longer_counted() {
    let folder = Folder::new();
    let tenants = "{\"name\":\"a\"},".repeat(250_000);
    let path = folder.write("a.json", format!("{{\"tenant\": [{tenants}{{}}]}}"));
    assert_refused_within(48, &path, &["100000 problems or more, 40 shown"]);
}

#[test]
fn no_include_is_searched_or_waited_for_without_end() {
    let folder = Folder::new();
    let pool = folder.write("conf.d/deep/a.toml", BLUE);
    let main = |pattern: &str| folder.write("main.toml", format!("include = '{pattern}'"));
    for link in ["here", "again"] {
        symlink(".", pool.with_file_name(link)).unwrap();
    }
    let config = evpulse_config::load(&main("conf.d/**/*.toml"))
        .unwrap()
        .config;
    assert_eq!(config.tenants.len(), 1);

    // Many names make the search wide, which is quicker than deep.
    for name in 0..400 {
        symlink(".", pool.with_file_name(name.to_string())).unwrap();
    }
    let causes = ["more than 100000 files and folders", "main.toml:1:"];
    assert_refused_within(64, &main("conf.d/deep/*/*/*/*.toml"), &causes);

    mkfifoat(CWD, pool.with_file_name("b.toml"), Mode::RUSR).unwrap();
    assert_refused_within(32, &main("conf.d/deep/*.toml"), &["b.toml is a pipe"]);
}

#[test]
fn a_state_file_is_limited() {
    let folder = Folder::new();
    let state = folder.write("state/objects.json", "");
    File::create(&state)
        .unwrap()
        .set_len((256 << 20) + 1)
        .unwrap();
    let mut command = validate_command(32, &folder.write("a.toml", BLUE));
    command.args(["--stored", "--state-dir"]);
    let output = command.arg(state.parent().unwrap()).output().unwrap();
    assert_refusal(
        &output,
        &["objects.json is unusable", "larger than 256 MiB"],
    );
}

#[test]
fn a_file_too_large_to_apply_is_bad_input() {
    let mut apply = Command::new(env!("CARGO_BIN_EXE_evpulse"));
    let folder = Folder::new();
    apply.arg("--run-dir").arg(folder.0.path());
    let output = apply.args(["apply", "/dev/zero"]).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("at most 8 MiB"));
}
