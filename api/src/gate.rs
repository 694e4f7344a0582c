use std::str::FromStr;

/// The feature gates, in Kubernetes' syntax.
///
/// ```
/// # use taintsync_api::FeatureGates;
/// let gates: FeatureGates = "MachineTaintPropagation=false".parse()?;
/// assert!(!gates.machine_taint_propagation);
/// # Ok::<(), taintsync_api::GateError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FeatureGates {
    /// Whether declared taints reach Nodes. On by default.
    pub machine_taint_propagation: bool,
}

/// Why a list of gates was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GateError {
    /// There is no such gate.
    #[error("unknown feature gate {0:?}; the only gate is MachineTaintPropagation")]
    Unknown(String),
    /// The value is missing, or is not a boolean.
    #[error("{0:?} is not a boolean; write MachineTaintPropagation=true or MachineTaintPropagation=false")]
    NotBoolean(String),
}

impl Default for FeatureGates {
    fn default() -> Self {
        Self { machine_taint_propagation: true }
    }
}

impl FromStr for FeatureGates {
    type Err = GateError;

    fn from_str(text: &str) -> Result<Self, GateError> {
        let mut gates = Self::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            if name.trim() != "MachineTaintPropagation" {
                return Err(GateError::Unknown(name.trim().into()));
            }
            gates.machine_taint_propagation = match value.trim() {
                "1" | "t" | "T" | "true" | "True" | "TRUE" => true,
                "0" | "f" | "F" | "false" | "False" | "FALSE" => false,
                _ => return Err(GateError::NotBoolean(entry.into())),
            };
        }
        Ok(gates)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gates_follow_kubernetes_syntax() {
        for (text, expected) in [
            ("", Ok(true)),
            (" MachineTaintPropagation = False ,", Ok(false)),
            ("MachineTaintPropagation=0,MachineTaintPropagation=t", Ok(true)),
            ("MachinePool=true", Err(GateError::Unknown("MachinePool".into()))),
            ("MachineTaintPropagation", Err(GateError::NotBoolean("MachineTaintPropagation".into()))),
            ("MachineTaintPropagation=on", Err(GateError::NotBoolean("MachineTaintPropagation=on".into()))),
        ] {
            assert_eq!(text.parse().map(|gates: FeatureGates| gates.machine_taint_propagation), expected, "{text}");
        }
    }
}
