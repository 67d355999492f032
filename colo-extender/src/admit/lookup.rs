//! Reads the `PodGroup` of another scheduler that a pod names.

use std::time::Duration;

use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
};
use serde_json::Value;
use tokio::time::timeout;

use super::marks::Reference;

/// Within the webhook's own.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Gives its spec, or why the pod is refused.
pub async fn fetch(
    client: &Client,
    namespace: &str,
    Reference { kind, name }: Reference<'_>,
) -> Result<Value, String> {
    let subject = format!("the pod names the PodGroup {name:.63} of {}", kind.group);
    if !crate::is_object_name(name) || !crate::is_object_name(namespace) {
        return Err(format!("{subject}, which is not a valid name"));
    }
    let groups = Api::<DynamicObject>::namespaced_with(
        client.clone(),
        namespace,
        &ApiResource::from_gvk(&kind),
    );
    match timeout(TIMEOUT, groups.get(name)).await {
        Ok(Ok(mut object)) => Ok(object.data["spec"].take()),
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => {
            Err(format!("{subject}, which does not exist; create that first"))
        }
        Ok(Err(error)) => Err(format!("{subject}, which colo-extender cannot read: {error}")),
        Err(_) => {
            Err(format!("{subject}, which the API server did not give in {TIMEOUT:?}; try again"))
        }
    }
}
