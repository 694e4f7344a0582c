//! Taints that other tools add and remove. Declaring one would keep it after its manager has removed it.

use taintsync_api::{
    names::CONTROL_PLANE_ROLE,
    reserved::{self, Usage},
};

/// Reasons and their key patterns. A leading or trailing `*` is a wildcard.
const EXCLUDED_KEYS: [(&str, &[&str]); 6] = [
    ("the cluster's installer manages it", &[CONTROL_PLANE_ROLE]),
    ("it marks a repair, and must not be put back", &[reserved::OUT_OF_SERVICE]),
    (
        "an autoscaler manages it",
        &[
            "*ClusterAutoscaler",
            "ignore-taint.cluster-autoscaler.kubernetes.io/*",
            "startup-taint.cluster-autoscaler.kubernetes.io/*",
            "status-taint.cluster-autoscaler.kubernetes.io/*",
            "karpenter.sh/*",
        ],
    ),
    (
        "it marks a passing event at the cloud provider",
        &[
            "aws-node-termination-handler/*",
            "NodeWithImpairedVolumes",
            "cloud.google.com/impending-node-termination",
            "cloud.google.com/maintenance-window-started",
            "remediator.kubernetes.azure.com/*",
        ],
    ),
    ("kured removes it after the reboot", &["*/kured-node-reboot", "kured.dev/*"]),
    (
        "an agent removes it when it is ready",
        &["*-not-ready", "*/not-ready", "readiness.k8s.io/*", "node.alpha.kubernetes.io/notReady-workload"],
    ),
];

pub(super) fn find_exclusion_reason(key: &str) -> Option<&'static str> {
    let matches_key = |pattern: &&str| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(end), _) => key.ends_with(end),
        (_, Some(start)) => key.starts_with(start),
        _ => key == *pattern,
    };
    let excluded = EXCLUDED_KEYS.iter().find(|(_, patterns)| patterns.iter().any(matches_key));
    reserved::find_reservation_reason(key, Usage::Declared).or(excluded.map(|(reason, _)| *reason))
}
