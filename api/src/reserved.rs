//! Reserved taint keys. One table feeds both the Rust check and the CRD's CEL rules.

use serde_json::{Value, json};

use crate::{
    hint::quote_truncated,
    names::{CONTROL_PLANE_ROLE, cluster_api},
    syntax,
};

/// The one key under `node.kubernetes.io/` that is for administrators to set.
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// The list that a key appears in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// `taints` or `lift`.
    Declared,
    /// `absentTaints`.
    Absent,
}

struct Reservation {
    /// A whole key, or a prefix that ends in `/`.
    name: &'static str,
    may_be_absent: bool,
    reason: &'static str,
}

const RESERVATIONS: [Reservation; 6] = [
    Reservation {
        name: "taintsync.dev/",
        may_be_absent: false,
        reason: "keys under taintsync.dev/ are taintsync's own",
    },
    Reservation {
        name: "node.kubernetes.io/",
        may_be_absent: false,
        reason: "Kubernetes manages the keys under node.kubernetes.io/, except out-of-service",
    },
    Reservation {
        name: "node.cloudprovider.kubernetes.io/",
        may_be_absent: false,
        reason: "the cloud provider manages the keys under node.cloudprovider.kubernetes.io/",
    },
    Reservation {
        name: cluster_api::STARTUP_TAINT,
        may_be_absent: false,
        reason: "this is Cluster API's startup taint",
    },
    Reservation {
        name: cluster_api::OUTDATED_TAINT,
        may_be_absent: false,
        reason: "this taint follows the revision of the MachineSet",
    },
    Reservation {
        name: "node-role.kubernetes.io/master",
        may_be_absent: true,
        reason: "this key is deprecated; use node-role.kubernetes.io/control-plane",
    },
];

/// Why the control-plane key is refused everywhere but on a control-plane Machine.
pub(crate) const CONTROL_PLANE_ONLY: &str =
    "node-role.kubernetes.io/control-plane is allowed only on a Machine labelled cluster.x-k8s.io/control-plane";

impl Reservation {
    fn is_prefix(&self) -> bool {
        self.name.ends_with('/')
    }

    fn matches(&self, key: &str) -> bool {
        if self.is_prefix() { key.starts_with(self.name) && key != OUT_OF_SERVICE } else { key == self.name }
    }

    fn build_rule(&self) -> Value {
        let name = self.name;
        let mut rule =
            if self.is_prefix() { format!("!self.startsWith('{name}')") } else { format!("self != '{name}'") };
        if OUT_OF_SERVICE.starts_with(name) {
            rule = format!("{rule} || self == '{OUT_OF_SERVICE}'");
        }
        json!({"rule": rule, "message": self.reason})
    }
}

fn list_reservations(usage: Usage) -> impl Iterator<Item = &'static Reservation> {
    RESERVATIONS.iter().filter(move |reserved| usage == Usage::Declared || !reserved.may_be_absent)
}

/// Returns why `key` is not allowed in `usage`, or `None` if it is allowed.
pub fn find_reservation_reason(key: &str, usage: Usage) -> Option<&'static str> {
    list_reservations(usage).find(|reserved| reserved.matches(key)).map(|reserved| reserved.reason)
}

/// Whether the key is under a reserved prefix, so that no managed-taints annotation may list it.
pub fn has_reserved_prefix(key: &str) -> bool {
    RESERVATIONS.iter().any(|reserved| reserved.is_prefix() && reserved.matches(key))
}

pub(crate) fn build_key_rules(usage: Usage) -> Vec<Value> {
    let limit = syntax::MAX_PREFIX_LENGTH;
    let prefix = json!({
        "rule": format!("self.indexOf('/') <= {limit}"),
        "message": format!("the part before / must have at most {limit} characters"),
    });
    std::iter::once(prefix).chain(list_reservations(usage).map(Reservation::build_rule)).collect()
}

pub(crate) fn build_control_plane_rule() -> Value {
    json!({"rule": format!("self != '{CONTROL_PLANE_ROLE}'"), "message": CONTROL_PLANE_ONLY})
}

pub(crate) fn validate_key(usage: Usage) -> impl Fn(&str, &()) -> garde::Result {
    move |key, ()| {
        if let Some((name, value)) = key.split_once('=') {
            let (name, value) = (quote_truncated(name), quote_truncated(value));
            return Err(garde::Error::new(format!("a key cannot contain '='; write key: {name} and value: {value}")));
        }
        syntax::validate_qualified_name(key)?;
        find_reservation_reason(key, usage).map_or(Ok(()), |reason| Err(garde::Error::new(reason)))
    }
}
