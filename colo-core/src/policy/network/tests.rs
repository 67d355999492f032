use super::*;
use crate::snapshot::tc::{Qdisc, Qdiscs};

const GBIT: u64 = 1_000_000_000;

fn link(index: u32, name: &str, kind: Kind) -> Link {
    Link { index, name: name.into(), kind, running: true, ..Link::default() }
}

fn member(index: u32, kind: Kind, master: u32) -> Link {
    Link { master: Some(master), ..link(index, &format!("dev{index}"), kind) }
}

/// Plans a host whose default route is by device 1, and whose ports all report `speed`.
fn plan_for(network: &str, links: Vec<Link>, speed: Option<u64>, driver: &str) -> Plan {
    plan_with(Needs::BATCH, network, links, speed, driver)
}

fn plan_with(
    needs: Needs,
    network: &str,
    links: Vec<Link>,
    speed: Option<u64>,
    driver: &str,
) -> Plan {
    let config = Config::parse(&format!("[network]\n{network}")).unwrap();
    let links: Links = links.into_iter().map(|link| (link.index, link)).collect();
    let routes = Routes {
        main_table: [1].into(),
        other_tables: links.keys().copied().filter(|index| *index >= 90).collect(),
        any_route: links.keys().copied().filter(|index| *index >= 80).collect(),
    };
    let hardware =
        links.keys().map(|index| (*index, Hardware { speed, driver: driver.into(), learnt: None }));
    let topology = topology(&config.network, &links, &routes);
    plan(&config, &Overrides::default(), needs, &links, topology, &hardware.collect())
}

fn one_nic(network: &str, speed: Option<u64>, driver: &str) -> (Option<Rates>, State) {
    let plan = plan_for(network, vec![link(1, "eth0", Kind::Nic)], speed, driver);
    (plan.ports[&1].rates, plan.ports[&1].health.state)
}

#[test]
fn capacity_comes_from_the_config_then_the_driver_and_a_virtual_speed_is_doubted() {
    let gigabit = Some(Rates { capacity: Some(GBIT), floor: GBIT / 10, ceiling: GBIT });
    assert_eq!(one_nic("", Some(GBIT), "ice"), (gigabit, State::Enforced));
    assert_eq!(one_nic("", Some(GBIT), "virtio_net"), (gigabit, State::Degraded));
    assert_eq!(one_nic("capacity = '1Gbit'", Some(9 * GBIT), "veth"), (gigabit, State::Enforced));
    assert_eq!(one_nic("", None, "ice"), (None, State::Unsupported));
    assert_eq!(one_nic("", None, "ena"), (Some(Rates::UNBOUNDED), State::Degraded));
}

#[test]
fn an_absolute_ceiling_needs_no_capacity_and_outranks_the_floor() {
    let alone = Some(Rates { capacity: None, floor: 0, ceiling: GBIT });
    assert_eq!(one_nic("batch_max = '1Gbit'", None, "ena"), (alone, State::Degraded));
    let low = Some(Rates { capacity: Some(25 * GBIT), floor: GBIT, ceiling: GBIT });
    assert_eq!(one_nic("batch_max = '1Gbit'", Some(25 * GBIT), "ice"), (low, State::Enforced));
    let both = "batch_max = '1Gbit'\nbatch_min = '50%'";
    assert_eq!(one_nic(both, Some(25 * GBIT), "ice"), (low, State::Degraded));
}

#[test]
fn a_bridge_over_a_vlan_over_a_bond_is_paced_on_the_members() {
    let stack = |standby| {
        vec![
            link(1, "br0", Kind::Bridge),
            Link { lower: Some(3), ..member(2, Kind::Stacked, 1) },
            link(3, "bond0", Kind::Bond),
            member(4, Kind::Nic, 3),
            Link { standby, ..member(5, Kind::Nic, 3) },
            member(6, Kind::Veth, 1),
            member(7, Kind::Other, 1),
        ]
    };
    let ceilings =
        |plan: &Plan| plan.paced().map(|(index, _, r)| (index, r.ceiling)).collect::<Vec<_>>();
    let balanced = plan_for("batch_max = '4Gbit'", stack(false), Some(10 * GBIT), "ice");
    assert_eq!(ceilings(&balanced), [(4, 2 * GBIT), (5, 2 * GBIT)]);
    assert_eq!(balanced.ports[&4].rates.unwrap().capacity, Some(10 * GBIT));
    assert_eq!(balanced.entries, [6].into());
    let failover = plan_for("batch_max = '4Gbit'", stack(true), Some(10 * GBIT), "ice");
    assert_eq!(ceilings(&failover), [(4, 4 * GBIT), (5, 4 * GBIT)]);
}

#[test]
fn any_route_adds_a_nic_but_not_a_vpn_or_a_pod() {
    let links = vec![
        link(1, "eth0", Kind::Nic),
        link(70, "unused", Kind::Nic),
        link(80, "storage", Kind::Nic),
        link(81, "pod", Kind::Veth),
        link(90, "eth1", Kind::Nic),
        link(91, "wg0", Kind::Other),
        Link { lower: Some(93), ..link(92, "cilium_host", Kind::Veth) },
    ];
    let plan = plan_for("", links, Some(GBIT), "ice");
    assert_eq!(plan.ports.keys().collect::<Vec<_>>(), [&1, &80, &90]);
}

#[test]
fn a_default_route_through_a_tunnel_is_degraded_until_the_uplink_is_named() {
    for (named, want) in [("", State::Degraded), ("interfaces = ['wg0']", State::Enforced)] {
        let network = format!("capacity = '1Gbit'\n{named}");
        let plan = plan_for(&network, vec![link(1, "wg0", Kind::Other)], None, "wireguard");
        assert_eq!(plan.ports[&1].health.state, want);
    }
}

#[test]
fn a_missing_interface_and_one_that_is_down_do_not_stop_the_rest() {
    let links = vec![link(1, "a", Kind::Nic), Link { running: false, ..link(2, "b", Kind::Veth) }];
    let plan = plan_for("interfaces = ['a', 'b', 'c']", links, Some(GBIT), "ice");
    assert_eq!((plan.paced().count(), plan.down.len(), &*plan.missing[0].0), (1, 1, "c"));
    assert!(plan.entries.is_empty());
}

#[test]
fn only_a_qdisc_that_nobody_chose_is_replaced() {
    let qdisc = |&(kind, handle): &(&str, u16)| Qdisc {
        kind: kind.into(),
        handle,
        queue: 1,
        flow_limit: Some(100),
        paces_sockets: false,
    };
    let cases: [(&[(&str, u16)], Queue); 9] = [
        (&[("noqueue", 0)], Queue::Ours),
        (&[("mq", 0), ("fq_codel", 0)], Queue::Ours),
        (&[("mq", OUR_HANDLE), ("fq", 0x8001), ("fq_codel", 0)], Queue::Ours),
        (&[("fq", OUR_HANDLE)], Queue::Ours),
        (&[("mq", 0), ("fq", 0)], Queue::Ours),
        (&[("fq", 1)], Queue::Theirs),
        (&[("htb", 1), ("fq", 2)], Queue::Police),
        (&[("mq", 1), ("fq_codel", 0)], Queue::Police),
        (&[("mq", OUR_HANDLE), ("fq", 0x8001), ("cake", 5)], Queue::Police),
    ];
    for (tree, want) in cases {
        let children = tree[1..].iter().map(qdisc).collect();
        let qdiscs = Qdiscs { root: Some(qdisc(&tree[0])), children, filter_hook: None };
        let link = Link { qdiscs, ..Link::default() };
        assert_eq!(queue(&link, GBIT / 10).0, want, "{tree:?}");
        let whole = |ceiling| queue(&link, ceiling).1 == Health::ENFORCED;
        assert_eq!((whole(GBIT / 10), whole(GBIT)), (want != Queue::Police, want == Queue::Ours));
    }
}

#[test]
fn ingress_takes_the_links_capacity_but_not_its_floor_or_ceiling() {
    let incoming = |ingress: &str| {
        let config = format!("capacity = '1Gbit'\nbatch_max = '1%'\n[ingress]\n{ingress}");
        plan_for(&config, vec![link(1, "eth0", Kind::Nic)], None, "ena").ports[&1].incoming
    };
    let of = |bps, ceiling| Some(Rates { capacity: Some(bps), floor: bps / 10, ceiling });
    assert_eq!(incoming(""), of(GBIT, GBIT));
    assert_eq!(incoming("capacity = '4Gbit'"), of(4 * GBIT, 4 * GBIT));
    let own = "batch_max = '50%'\n[ingress.link.eth0]\ncapacity = '2Gbit'";
    assert_eq!(incoming(own), of(2 * GBIT, GBIT));
}

#[test]
fn a_workloads_limit_needs_neither_batch_nor_a_capacity() {
    let used = |batch, ingress, limits| {
        let needs = Needs { batch, batch_exists: batch, ingress, limits };
        let plan = plan_with(needs, "", vec![link(1, "eth0", Kind::Nic)], None, "ice");
        let port = &plan.ports[&1];
        (
            Direction::BOTH.map(|it| plan.paces(1, it)),
            [port.health.state, port.incoming_health.state],
        )
    };
    let (whole, partly, not) = (State::Enforced, State::Degraded, State::Unsupported);
    assert_eq!(used(false, false, [true, false]), ([true, false], [whole, whole]));
    assert_eq!(used(false, true, [false, true]), ([true, true], [whole, whole]));
    assert_eq!(used(true, true, [true, false]), ([true, false], [partly, not]));
    assert_eq!(used(true, true, [false, true]), ([true, true], [not, partly]));
    assert_eq!(used(true, false, [false, true]).0, [false, false]);
}
