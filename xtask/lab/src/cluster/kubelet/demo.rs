//! `cargo xtask demo cluster`: batch Jobs borrow a fully booked node, and give it back.

use anyhow::Result;

use super::{
    CGROUPFS, HIGH, LOW, eviction,
    isolation::{self, Gets},
    lending,
    pods::{PEER, WEB},
    site::{self, LINK_MBIT, Scheduler, Site},
};

pub fn show((): ()) -> Result<()> {
    println!("\n1. Starting a control plane, and a node with two online pods");
    let site = Site::start(CGROUPFS, Scheduler::Pod)?;
    let kubectl = |args: &str| {
        let said = site.plane.kubectl(&args.split(' ').collect::<Vec<_>>())?.success()?;
        println!("\n$ kubectl {args}\n{said}");
        anyhow::Ok(())
    };

    println!("2. Installing the chart, and submitting two batch Jobs. The node only observes.");
    let jobs = [LOW, HIGH];
    site.install(&site::config(&[]))?;
    lending::only_observes(&site, &jobs)?;
    kubectl("get pods --all-namespaces")?;

    println!("3. `web` books all the CPU that is left, and an ordinary pod is turned down.");
    println!("   With the label colo.dev/colocation=true on the node, the Jobs run all the same.");
    lending::lends(&site, &jobs)?;
    kubectl("get pods --label-columns=colo.dev/class,colo.dev/level")?;
    kubectl("get nodereports")?;

    println!("4. Measuring a batch pod, with isolation turned off in the ConfigMap and then on\n");
    let off = isolation::unprotected(&site)?;
    let on = Gets::measure(&site, &site.pod(HIGH.name)?, &site.pod(PEER)?)?;
    println!("{:52}{:>8}{:>8}", "", "Off", "On");
    let [share_off, share_on] = [&off, &on].map(|it| it.cpu_share * 100.0);
    let label = "its share of a CPU, beside a pod that requests none";
    println!("{label:52}{share_off:>7.1}%{share_on:>7.1}%");
    let share = isolation::cpu_share(&site, &site.pod(HIGH.name)?, &site.pod(WEB)?)? * 100.0;
    println!("{:52}{:8}{share:>7.1}%", "its share of a CPU, beside `web`", "");
    let label = format!("what it sends, on a link set to {LINK_MBIT} Mbit/s");
    println!("{label:52}{:>8.1}{:>8.1}", off.mbit, on.mbit);

    println!("\n5. `web` gets busy, and the node passes its eviction mark\n");
    for (job, evidence) in jobs.iter().zip(eviction::by_level(&site)?) {
        println!("{} (level {}): {evidence}", job.name, job.level);
    }
    println!("\nThe node was a QEMU guest, with the real kubelet and containerd.");
    Ok(())
}
crate::scenario!(show);
