//! The monitor port.

use evpulse_engine::FabricChange;
use evpulse_engine::FabricView;
use evpulse_netlink::{Error, Kernel};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::blue_host;
use crate::host::{BLUE, Host, sh, source};

#[tokio::test]
async fn joining_changes_nothing_about_a_bridge_without_a_pinned_mac() {
    let setup = "echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
        ip link add br0 up type bridge
        ip link add vx0 address fe:ff:ff:ff:ff:fe mtu 9000 master br0 up type vxlan id 10100 dstport 4789
        ip neigh add 198.18.0.9 lladdr 02:00:00:00:00:09 dev br0";
    let mut host = Host::new(setup, &[BLUE]).await;
    let bridge =
        "ip link show br0 | grep -oE 'mtu [0-9]+|ether [^ ]+'; ip neigh show nud permanent";
    let before = sh(bridge);
    let port = host.join(BLUE).await;
    assert_eq!(host.view().port(BLUE), Some(port));
    assert!(host.told.contains(&FabricChange::Devices(BLUE)));
    assert_eq!(sh(bridge), before);
    let shown = sh("ip -d link show evp10100");
    for setting in [
        "mtu 9000",
        "qlen 4096",
        "learning off flood on",
        "mcast_router 2",
        "addrgenmode none",
    ] {
        assert!(shown.contains(setting), "{setting}: {shown}");
    }
    assert_eq!(
        sh("cat /proc/sys/net/ipv6/conf/evp10100/disable_ipv6"),
        "1\n"
    );

    host.kernel.remove_port(BLUE).await.unwrap();
    host.catch_up().await;
    assert_eq!(
        (host.view().port(BLUE), host.view().interface("evp10100")),
        (None, None)
    );
    assert_eq!(sh(bridge), before);
}

#[tokio::test]
async fn joining_again_keeps_the_advertisement_and_lets_the_bridges_mtu_grow() {
    let mut host = blue_host().await;
    let port = host.join(BLUE).await;
    host.advertise(BLUE, &source()).await.unwrap();
    host.run("ip link del vm0; ip link set vx0 mtu 9000").await;
    host.kernel.join(port, &host.devices(BLUE)).await.unwrap();
    host.catch_up().await;
    assert_eq!(host.devices(BLUE).mtu, 9000);
    assert!(host.view().is_advertised(BLUE, &source()));
}

#[tokio::test]
async fn a_device_that_only_has_the_name_is_never_touched() {
    let mut host = blue_host().await;
    host.run("ip link add evp10100 type veth peer name other")
        .await;
    let before = sh("ip -d link show evp10100");
    assert!(host.view().is_foreign("evp10100"));
    let result = host
        .kernel
        .join(host.index("evp10100"), &host.devices(BLUE))
        .await;
    assert!(matches!(result, Err(Error::Foreign(_))), "{result:?}");
    host.kernel.remove_port(BLUE).await.unwrap();
    assert_eq!(host.kernel.cleanup().await.unwrap(), []);
    assert_eq!(sh("ip -d link show evp10100"), before);
}

#[tokio::test]
async fn another_daemons_port_and_rows_are_left_alone() {
    let mut host = blue_host().await;
    let port = host.join(BLUE).await;
    host.advertise(BLUE, &source()).await.unwrap();
    let other = Host::open(&"é".repeat(200), &[BLUE]).await;
    assert_eq!(
        (host.view().ports(), other.view().ports()),
        (vec![BLUE], vec![])
    );
    assert!(other.kernel.join(port, &other.devices(BLUE)).await.is_err());
    other.kernel.withdraw(BLUE).await.unwrap();
    other.kernel.remove_port(BLUE).await.unwrap();
    other.kernel.cleanup().await.unwrap();
    host.catch_up().await;
    assert!(host.view().is_advertised(BLUE, &source()));
}

#[tokio::test]
async fn a_missing_privilege_is_named() {
    let mut host = blue_host().await;
    host.join(BLUE).await;
    let unprivileged = std::thread::spawn(|| {
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::NET_ADMIN);
        set_capabilities(None, sets).unwrap();
        Kernel::open("test").unwrap()
    });
    let error = unprivileged
        .join()
        .unwrap()
        .remove_port(BLUE)
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.starts_with("cannot delete evp10100") && error.ends_with("CAP_NET_ADMIN"),
        "{error}"
    );
}
