//! Qdiscs.

/// The handle of every root qdisc that Colo makes, by which it knows them with no journal.
pub const OUR_HANDLE: u16 = 0xc010;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Qdisc {
    pub kind: String,
    /// Zero for one that the kernel attached by default.
    pub handle: u16,
    /// Under mq, the number of its queue, from 1.
    pub queue: u16,
    /// For fq: how many packets one flow may have waiting.
    pub flow_limit: Option<u32>,
    pub paces_sockets: bool,
}

/// A device's qdiscs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Qdiscs {
    /// `None` until the device has first been up.
    pub root: Option<Qdisc>,
    /// The children of the root.
    pub children: Vec<Qdisc>,
    /// `clsact`, or the older `ingress`, which has no egress side.
    pub filter_hook: Option<String>,
}

impl Qdiscs {
    /// The qdiscs that packets wait in: the root, or under mq its children.
    pub fn leaves(&self) -> &[Qdisc] {
        match &self.root {
            Some(root) if root.kind == "mq" || root.kind == "mqprio" => &self.children,
            root => root.as_slice(),
        }
    }

    pub fn root_is_ours(&self) -> bool {
        self.root.as_ref().is_some_and(|root| root.handle == OUR_HANDLE)
    }
}
