//! The keys of a routed tenant: `l3vni` and `snat`.

use std::net::IpAddr;

use evpulse_config::{Catalog, Document, Draft, Kind, Spec};
use evpulse_engine::Tenant;
use serde_json::{Value, json};

use crate::{BLUE, Folder, WEB, assert_refused, valid};

/// Four lines.
const ROUTED: &str = "[[tenant]]\nname = 'blue'\nl3vni = 5000\nsource_ips = ['198.20.0.250']\n";

/// Six lines.
const TWO_HOSTS: &str = "[[tenant]]\nname = 'blue'\nl3vni = 5000\n\
    sources.hv1.ips = ['198.20.0.251']\n\
    sources.hv2.ips = ['198.20.0.252']\n\n";

/// Six lines: another tenant.
fn red(vni: u32, l3vni: u32, source: &str) -> String {
    format!(
        "[[tenant]]\nname = 'red'\nvni = {vni}\nl3vni = {l3vni}\n\
         source_mac = '02:65:76:00:00:02'\nsource_ips = ['{source}']\n"
    )
}

fn tenant_on(host: &str, text: &str) -> Tenant {
    Tenant::clone(&valid(format!("name = '{host}'\n{text}")).tenants[0])
}

fn ips(texts: &[&str]) -> Vec<IpAddr> {
    texts.iter().map(|it| it.parse().unwrap()).collect()
}

#[test]
fn a_tenant_has_an_l2vni_an_l3vni_or_both() {
    let vnis = |text: &str| {
        let tenant = tenant_on("hv1", text);
        (tenant.vni.get(), tenant.l3vni.map(|it| it.get()))
    };
    assert_eq!(vnis(BLUE), (10100, None));
    assert_eq!(vnis(&format!("{BLUE}l3vni = 5000")), (10100, Some(5000)));
    assert_eq!(vnis(ROUTED), (5000, Some(5000)));
}

#[test]
fn with_only_an_l3vni_the_mac_follows_from_the_address_unless_it_is_given() {
    let mac = |host, text: &str| tenant_on(host, text).source.unwrap().mac.to_string();
    assert_eq!(mac("hv1", ROUTED), "0e:00:c6:14:00:fa");
    assert_eq!(mac("hv2", TWO_HOSTS), "0e:00:c6:14:00:fc");
    let given = format!("{ROUTED}source_mac = '02:65:76:00:00:09'");
    assert_eq!(mac("hv1", &given), "02:65:76:00:00:09");
    let ipv6 = |ip| mac("hv1", &ROUTED.replace("198.20.0.250", ip));
    assert_ne!(ipv6("2001:db8:1::250"), ipv6("2001:db8:2::250"));
    assert_refused(format!("{ROUTED}vni = 1"), 1, "\"source_mac\" is missing");
}

#[test]
fn each_host_has_only_its_own_snat() {
    let shared = format!("{ROUTED}snat = ['2001:db8::241', '198.20.0.241']\n");
    let both = ips(&["198.20.0.241", "2001:db8::241"]);
    assert_eq!(tenant_on("hv1", &shared).snat, both);
    let each = format!("{TWO_HOSTS}sources.hv1.snat = '198.20.0.241'\n");
    let owned = format!("{TWO_HOSTS}owner = 'hv1'\nsnat = '198.20.0.241'\n");
    let alone = format!("{ROUTED}owner = 'hv1'\nsnat = '198.20.0.241'\n");
    for text in [each, owned, alone] {
        assert_eq!(tenant_on("HV1", &text).snat, both[..1], "{text}");
        assert_eq!(tenant_on("hv2", &text).snat, ips(&[]), "{text}");
        assert_eq!(tenant_on("hv3", &text).snat, ips(&[]), "{text}");
    }
}

#[test]
fn vnis_that_do_not_fit_together_are_refused() {
    let neither = ROUTED.replace("l3vni = 5000", "");
    assert_refused(neither, 1, "give vni, l3vni, or both");
    assert_refused(ROUTED.replace("l3vni", "l3_vni"), 3, "mean \"l3vni\"?");
    assert_refused(ROUTED.replace("5000", "0"), 3, "from 1 to 16777215");
    assert_refused(format!("{BLUE}l3vni = 10100"), 6, "also the tenant's vni");
    let text = BLUE.to_owned() + &red(2, 10100, "198.18.0.251");
    assert_refused(text, 9, "10100 is the vni of tenant \"blue\"");
    let text = ROUTED.to_owned() + &red(5000, 6000, "198.18.0.251");
    assert_refused(text, 3, "5000 is the vni of tenant \"red\"");
    let second = ROUTED.replace("blue", "red").replace("250", "251");
    assert_refused(ROUTED.to_owned() + &second, 7, "also has only L3VNI 5000");
    valid(ROUTED.to_owned() + &red(2, 5000, "198.18.0.251"));
}

#[test]
fn a_bad_snat_is_refused() {
    for (keys, line, cause) in [
        ("snat = '198.20.0.241'", 7, "all 2 hosts in sources"),
        ("sources.hv1.snat = '198.20.0.241/32'", 7, "prefix length"),
        (
            "sources.hv1.snat = ['198.20.0.241', '198.20.0.242']",
            7,
            "second IPv4 address",
        ),
        (
            "sources.hv1.snat = '198.20.0.252'",
            7,
            "belongs to the source of tenant \"blue\" on \"hv2\"",
        ),
        (
            "sources.hv1.snat = '198.20.0.241'\nsources.hv2.snat = '198.20.0.241'",
            8,
            "both have 198.20.0.241",
        ),
        (
            "owner = 'hv1'\nsnat = '198.20.0.241'\nsources.hv1.snat = '198.20.0.242'",
            8,
            "sources.hv1 has one too",
        ),
    ] {
        assert_refused(format!("{TWO_HOSTS}{keys}"), line, cause);
    }
    let tenant = format!("{BLUE}snat = '198.18.0.241'\n{WEB}");
    let cause = "198.18.0.241 belongs to the snat of tenant \"blue\"";
    assert_refused(format!("{tenant}backends = '198.18.0.241:80'"), 10, cause);
    let frontend = "backends = []\nfrontends = '198.18.0.241:80'";
    assert_refused(format!("{tenant}{frontend}"), 11, cause);
}

#[test]
fn a_link_local_address_is_only_for_the_source_of_a_bridged_tenant() {
    for ip in ["fe80::1", "169.254.0.1"] {
        let cause = format!("{ip} is a link-local address");
        assert_refused(format!("{BLUE}snat = '{ip}'"), 6, &cause);
        assert_refused(format!("{TWO_HOSTS}sources.hv1.snat = '{ip}'"), 7, &cause);
        assert_refused(ROUTED.replace("198.20.0.250", ip), 4, &cause);
        assert_refused(TWO_HOSTS.replace("198.20.0.252", ip), 5, &cause);
        assert_refused(red(2, 5000, ip), 6, &cause);
        valid(red(2, 5000, ip).replace("l3vni = 5000", ""));
    }
}

#[test]
fn an_address_has_one_use_in_an_l3vni_and_is_free_in_another() {
    let blue = format!("{ROUTED}snat = '198.20.0.241'\n");
    let pool = WEB.replace("blue", "red") + "backends = '198.20.0.250:80'";
    for (source, rest, line, cause) in [
        ("198.20.0.250", "", 11, "both tenants are in L3VNI 5000"),
        ("198.20.0.241", "", 11, "the snat of tenant \"blue\""),
        ("198.18.0.1", "snat = '198.20.0.241'", 12, "L3VNI 5000"),
        ("198.18.0.1", &pool, 15, "the source of tenant \"blue\""),
    ] {
        let text = |l3vni| format!("{blue}{}{rest}", red(2, l3vni, source));
        assert_refused(text(5000), line, cause);
        valid(text(6000));
    }
}

#[test]
fn different_l3vnis_keep_frontends_and_backends_apart() {
    let half = |name: &str, vni: u8, keys: &str, vip: u8| {
        let pool = format!("backends = '10.0.0.1:80'\nfrontends = '10.1.0.{vip}:80'");
        format!("{BLUE}{keys}\n{WEB}{pool}\n")
            .replace("blue", name)
            .replace("web", name)
            .replace("10100", &vni.to_string())
            .replace("0.250", &format!("0.{vni}"))
    };
    let (five, six) = ("l3vni = 5", "l3vni = 6");
    let (five_a, five_b) = ("l3vni = 5\ningress = 'a'", "l3vni = 5\ningress = 'b'");
    for (blue, red, vip, problem) in [
        (five, six, 1, None),
        (five, five, 2, None),
        (five_a, five_b, 1, None),
        (five, "ingress = 'b'\nmark = 2", 1, None),
        (five, five, 1, Some((22, "the same l3vni"))),
        (five, five_b, 1, Some((23, "the same l3vni"))),
        (five_a, five, 1, Some((23, "the same l3vni"))),
        (five, "mark = 2", 1, Some((22, "ingress"))),
        (five, "", 2, Some((21, "mark"))),
    ] {
        let text = half("blue", 1, blue, 1) + &half("red", 2, red, vip) + "[output.nftables]";
        match problem {
            Some((line, remedy)) => assert_refused(text, line, remedy),
            None => assert_eq!(valid(text).pools.len(), 2),
        }
    }
}

fn as_json(text: &str) -> Value {
    let (draft, config) = Draft::load(&Folder::new().write("a.toml", text)).unwrap();
    assert_eq!(valid(serde_json::to_string(&draft).unwrap()), config);
    let stored = Spec::Tenant(draft.tenants[0].clone()).json();
    let restored = Spec::restore(Kind::Tenant, &stored, &Document::label("store".into())).unwrap();
    assert_eq!(restored.object.json(), stored);
    serde_json::from_str(&stored).unwrap()
}

#[test]
fn the_keys_are_stored_only_where_they_are_used() {
    let bridged = as_json(&format!("{BLUE}snat = []"));
    assert_eq!((bridged.get("l3vni"), bridged.get("snat")), (None, None));
    let routed = as_json(&format!(
        "name = 'hv1'\n{TWO_HOSTS}sources.hv1.snat = '198.20.0.241'"
    ));
    assert_eq!((routed.get("vni"), &routed["l3vni"]), (None, &json!(5000)));
    assert_eq!(routed["sources"]["hv1"]["snat"], json!(["198.20.0.241"]));
    assert_eq!(routed["sources"]["hv2"].get("snat"), None);
}

#[test]
fn a_write_is_checked_against_the_other_tenants_of_its_l3vni() {
    let text = format!(
        "{ROUTED}{}{WEB}backends = '198.19.0.11:80'",
        red(2, 5000, "198.18.0.250")
    );
    let loaded = evpulse_config::load(&Folder::new().write("a.toml", text)).unwrap();
    let mut catalog = Catalog::new(&loaded, Document::label("store".into()));
    let proposal = catalog.propose_file(loaded, Vec::new()).unwrap();
    catalog.commit(proposal);
    let mut put = |kind, object: Value| {
        let document = Document::new("request", object.to_string().into()).unwrap();
        let specs = catalog.read(Some(kind), &document).unwrap();
        catalog.propose(specs).err().map(|it| it.to_string())
    };
    let pool = json!({"name": "db", "tenant": "blue", "backends": ["198.18.0.250:80"]});
    let error = put(Kind::Pool, pool).unwrap();
    assert!(error.contains("the source of tenant \"red\""), "{error}");
    let green = |l3vni: u32| {
        json!({"name": "green", "vni": 3, "l3vni": l3vni, "snat": ["198.19.0.11"],
            "source_mac": "02:65:76:00:00:03", "source_ips": ["198.19.0.250"]})
    };
    let error = put(Kind::Tenant, green(5000)).unwrap();
    assert!(error.contains("the snat of tenant \"green\""), "{error}");
    assert_eq!(put(Kind::Tenant, green(6000)), None);
}
