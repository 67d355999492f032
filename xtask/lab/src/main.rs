//! The guest side of the lab. Started by the guest's init, and by itself for each job and actor.

fn main() -> anyhow::Result<()> {
    colo_lab::harness::main()
}
