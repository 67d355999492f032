//! Makes and removes the `PodGroup` of a group that only its pods declare.

use std::time::{Duration, Instant};

use colo_common::cluster::{Pod, names};
use kube::ResourceExt;

use super::{
    Order,
    fold::MAX_MEMBERS,
    group::{Group, is_due},
    object::{Reason, Why},
    roles::{self, Minimums},
};

const RETRY: Duration = Duration::from_secs(2);
/// How long such a `PodGroup` outlasts its last pod.
const KEPT: Duration = Duration::from_secs(30);

/// What a member's annotations, which admission has checked, say of its group.
#[derive(Clone, Debug)]
pub struct Declaration {
    pub min_member: usize,
    pub min_roles: Minimums,
    pub min_resources: Option<serde_json::Value>,
}

impl Declaration {
    pub fn of(pod: &Pod) -> Option<Self> {
        let min_member = pod
            .annotations()
            .get(names::MIN_MEMBER)?
            .parse()
            .ok()
            .filter(|count| (1..=MAX_MEMBERS).contains(count))?;
        let min_roles =
            pod.annotations().get(names::MIN_ROLES).and_then(|text| roles::parse(text).ok());
        let min_resources = pod
            .annotations()
            .get(names::MIN_RESOURCES)
            .and_then(|text| serde_json::from_str(text).ok());
        Some(Self { min_member, min_roles: min_roles.unwrap_or_default(), min_resources })
    }
}

impl Group {
    /// The largest minimum that a waiting member declares, unless the `PodGroup` has that.
    fn unmet_declaration(&self) -> Option<&Declaration> {
        let declared = self
            .pending()
            .filter_map(|member| member.pod.declaration.as_deref())
            .max_by_key(|declared| (declared.min_member, &declared.min_roles))?;
        let is_met = self.spec.as_ref().is_some_and(|spec| match spec.is_declared {
            true => {
                spec.min_member == Ok(declared.min_member)
                    && spec.min_roles.as_ref() == Ok(&declared.min_roles)
            }
            false => spec.min_member.as_ref().is_ok_and(|own| *own >= declared.min_member),
        });
        (!is_met).then_some(declared)
    }

    pub fn check_declaration(&self) -> Result<(), Why> {
        let Some(Declaration { min_member, .. }) = self.unmet_declaration() else { return Ok(()) };
        Err(match self.spec.as_ref().filter(|spec| !spec.is_declared) {
            Some(_) => Reason::BadMinMember.because(format!("has a PodGroup that needs fewer than the {min_member} members that its pods declare; raise its minMember, or delete it")),
            None => Reason::GroupMissing.because("waits for colo-extender to make its PodGroup; if this lasts, see the extender's log"),
        })
    }

    /// `has_runs` is whether a run of a CronJob shares its `PodGroup`.
    pub fn keep_declared(&mut self, has_runs: bool, now: Instant, orders: &mut Vec<Order>) {
        let is_colos = self.spec.as_ref().is_none_or(|spec| spec.is_declared);
        let is_unused = self.members.is_empty() && !has_runs && self.key.run.is_none();
        self.unused_since = is_unused.then(|| self.unused_since.unwrap_or(now));
        if !is_colos || !is_due(self.declared, RETRY, now) {
            return;
        }
        let order = match (self.unmet_declaration(), &self.spec) {
            (Some(declaration), _) => Order::Declare(self.key.clone(), declaration.clone()),
            (_, Some(spec)) if self.unused_since.is_some_and(|since| since + KEPT <= now) => {
                Order::Forget(self.key.clone(), spec.uid.clone())
            }
            _ => return,
        };
        orders.push(order);
        self.declared = Some(now);
    }
}
