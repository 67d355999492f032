//! Where batch pods go when several nodes would take them.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Lender, Pod, Rig, profile};

/// Named for their application.
fn pods(app: &str, count: usize, pool: &str) -> Vec<Pod> {
    (0..count).map(|at| Pod::batch(&format!("{app}-{at}"), 1000).app(app).in_pool(pool)).collect()
}

/// How many of the pods are on each node, once all are bound.
fn spread(rig: &Rig, pods: &[Pod], nodes: &[Lender; 3]) -> Result<[usize; 3]> {
    let homes: Vec<_> = pods.iter().map(|pod| rig.bound(pod.name(), 30)).collect::<Result<_>>()?;
    Ok(nodes.each_ref().map(|node| homes.iter().filter(|home| **home == node.name).count()))
}

fn pool(name: &str, cores: [u32; 3]) -> [Lender; 3] {
    [0, 1, 2].map(|at| Lender::new(&format!("{name}-{at}"), name, cores[at]))
}

pub fn balances(rig: &mut Rig) -> Result<()> {
    let [by_colo, by_stock] = ["even", "uneven"].map(|name| pool(name, [4, 8, 12]));
    for nodes in [&by_colo, &by_stock] {
        rig.lend(nodes)?;
        // The nodes that lend most have no ordinary capacity left.
        rig.submit(nodes[1..].iter().map(|node| Pod::online(&node.name, 8000).on(&node.name)))?;
    }
    let guided = pods("guided", 12, "even");
    rig.submit_at_once(guided.clone())?;
    let counts = spread(rig, &guided, &by_colo)?;
    ensure!(counts == [2, 4, 6], "nodes that lend 4, 8 and 12 cores got {counts:?} pods");

    let control: Vec<_> =
        pods("stock", 12, "uneven").into_iter().map(Pod::for_stock_scheduler).collect();
    rig.submit(control.clone())?;
    let counts = spread(rig, &control, &by_stock)?;
    ensure!(counts[0] == 4, "the control did not fill the smallest node: {counts:?}");
    Ok(())
}

/// In each pool the first node is so large that balance alone would give it every pod.
pub fn separates(rig: &mut Rig) -> Result<()> {
    // Earlier runs, elsewhere. The two nodes disagree, and the one that watched longer prevails.
    let first = json!([profile("etl", "disk", 900), profile("sums", "disk", 100)]);
    let second = json!([
        profile("etl", "cpu", 100),
        profile("sums", "cpu", 900),
        profile("db", "disk", 900),
        profile("copy", "network", 900),
    ]);
    rig.lend(&[
        Lender::new("past-0", "past", 1).reporting("profiles", first),
        Lender::new("past-1", "past", 1).reporting("profiles", second),
    ])?;
    let cases = [
        ("unknown", 3, [3, 0, 0], "with no profile"),
        ("copy", 3, [1, 1, 1], "rivals of each other"),
        ("etl", 2, [0, 1, 1], "rivals of the database"),
        ("sums", 1, [1, 0, 0], "no rival of the database"),
    ];
    let pools = cases.map(|(app, ..)| pool(app, [64, 4, 4]));
    for nodes in &pools {
        rig.lend(nodes)?;
        let large = &nodes[0].name;
        rig.submit([Pod::online(&format!("db-{large}"), 100).app("db").on(large)])?;
    }
    rig.submit_at_once(cases.iter().flat_map(|&(app, count, ..)| pods(app, count, app)))?;
    for ((app, count, expected, what), nodes) in cases.into_iter().zip(&pools) {
        let counts = spread(rig, &pods(app, count, app), nodes)?;
        ensure!(counts == expected, "{app}, {what}: {counts:?}, expected {expected:?}");
    }
    Ok(())
}
