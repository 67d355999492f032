//! The cluster's certificates and fixed tokens, which are worth nothing outside the sandbox.

use std::path::PathBuf;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use super::{
    sandbox::{ADDRESS, API_SERVICE},
    scratch, write,
};

pub const ADMIN_TOKEN: &str = "admin";
pub const KUBELET_TOKEN: &str = "kubelet";
/// The one node that may have a kubelet.
pub const NODE: &str = "node";

/// Writes `ca.crt`, `server.crt`, `server.key`, `accounts.key`, `accounts.pub` and `tokens.csv`.
pub fn make() -> Result<()> {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "Colo's lab");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    write("ca.crt", &authority.pem())?;

    let key = KeyPair::generate()?;
    let names = [ADDRESS, API_SERVICE, "127.0.0.1", "kubernetes.default.svc"].map(String::from);
    write("server.crt", &CertificateParams::new(names)?.signed_by(&key, &authority)?.pem())?;
    write("server.key", &key.serialize_pem())?;

    let accounts = KeyPair::generate()?;
    write("accounts.key", &accounts.serialize_pem())?;
    write("accounts.pub", &accounts.public_key_pem())?;

    let admin = format!("{ADMIN_TOKEN},admin,1,system:masters");
    write("tokens.csv", &format!("{admin}\n{KUBELET_TOKEN},system:node:{NODE},2,system:nodes\n"))?;
    Ok(())
}

pub fn kubeconfig(authority: PathBuf, token: &str) -> String {
    let cluster =
        json!({"server": format!("https://{ADDRESS}:443"), "certificate-authority": authority});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    });
    config.to_string()
}

pub fn write_kubeconfig(name: &str, token: &str) -> Result<PathBuf> {
    write(&format!("{name}.kubeconfig"), &kubeconfig(scratch("ca.crt"), token))
}
