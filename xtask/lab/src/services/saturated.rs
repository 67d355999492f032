//! Each service by itself, asked as fast as it answers by clients on the same CPUs.

use std::{
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use fastrand::Rng;

use super::{Layout, clients::Exchange, layout::Site, nginx, postgres, redis};
use crate::{
    cpu::scheduler,
    fixture::{Actor, Cgroup, now},
    net::{Network, Port},
};

const WARM_UP: Duration = Duration::from_millis(500);
const LENGTH: Duration = Duration::from_secs(2);

/// Requests a second, in the order of [`super::SERVICES`].
pub fn measure((packages, has_scheduler): (PathBuf, bool)) -> Result<Vec<f64>> {
    let network = Network::new(Port::default())?;
    let (site, clients) =
        (Site::new(Layout::Systemd, &network)?, Cgroup::with_weight("clients", 100)?);
    let servers = [
        redis::start(&packages, &site.redis, &network)?,
        nginx::start(&packages, &site.nginx, &network)?,
        postgres::start(&packages, &site.postgres, &network)?,
    ];
    // A rule is enough to have the scheduler loaded.
    let rules =
        format!("[network]\nenabled = false\n{}", crate::fixture::agent::batch_rule("none"));
    let _agent =
        has_scheduler.then(|| scheduler::start_in(&rules, (&site.agent).into())).transpose()?;
    let files = nginx::exchanges(servers[1].1)?;
    let rates = servers.iter().enumerate().map(|(service, (_, address))| {
        Actor::spawn(ask, &(service, *address, files.clone()), &clients)?.join()
    });
    rates.collect()
}
crate::scenario!(measure);

fn ask((service, address, files): (usize, SocketAddr, Vec<Exchange>)) -> Result<f64> {
    let mut streams = (0..postgres::CONNECTIONS)
        .map(|_| TcpStream::connect(address))
        .collect::<Result<Vec<_>, _>>()?;
    streams.iter_mut().filter(|_| service == 2).try_for_each(postgres::log_in)?;
    let (start, files) = (now() + WARM_UP, &files);
    let converse = |seed, mut stream: TcpStream| {
        let (mut random, mut buffer, mut answered) =
            (Rng::with_seed(seed), vec![0; 64 << 10], 0u32);
        stream.set_nodelay(true)?;
        while now() < start + LENGTH {
            let exchange = match service {
                0 => redis::exchange(&mut random),
                1 => nginx::choose(files, &mut random),
                _ => postgres::exchange(&mut random),
            };
            exchange.make(&mut stream, &mut buffer)?;
            answered += u32::from((start..start + LENGTH).contains(&now()));
        }
        Ok(answered)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..)
            .zip(streams)
            .map(|(seed, stream)| scope.spawn(move || converse(seed, stream)))
            .collect();
        let answered =
            threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a panic"))?);
        Ok(f64::from(answered.sum::<Result<u32>>()?) / LENGTH.as_secs_f64())
    })
}
crate::role!(ask);
