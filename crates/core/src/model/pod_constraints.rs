//! The scheduling constraints between Pods: required Pod affinity and host ports.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{metadata::Name, requirement::Requirement};

/// The label that every namespace has, with its name as the value.
const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// A term of required Pod affinity or anti-affinity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PodAffinityTerm {
    pub topology_key: String,
    label_selector: Option<LabelSelector>,
    namespaces: Vec<Name>,
    namespace_selector: Option<LabelSelector>,
}

/// Unlike kube's `Selector` it can be hashed, and so interned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct LabelSelector {
    match_labels: BTreeMap<String, String>,
    match_expressions: Box<[Requirement]>,
}

impl LabelSelector {
    fn matches<'a>(&self, get_label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.match_labels.iter().all(|(key, value)| get_label(key) == Some(value))
            && self.match_expressions.iter().all(|each| each.matches(get_label(&each.key)))
    }

    fn keys(&self) -> impl Iterator<Item = &String> {
        self.match_labels.keys().chain(self.match_expressions.iter().map(|each| &each.key))
    }
}

impl PodAffinityTerm {
    /// Fills in the default, the Pod's own `namespace`. Namespaces are not watched, so this returns `None` for a term
    /// that selects them by anything but their name.
    pub(crate) fn resolve_namespaces(mut self, namespace: &Name) -> Option<Self> {
        match &self.namespace_selector {
            Some(selector) if selector.keys().any(|key| key != NAMESPACE_NAME) => return None,
            None if self.namespaces.is_empty() => self.namespaces.push(namespace.clone()),
            _ => {}
        }
        Some(self)
    }

    pub fn selects_namespace(&self, namespace: &str) -> bool {
        self.namespaces.iter().any(|each| **each == *namespace)
            || self.namespace_selector.as_ref().is_some_and(|selector| selector.matches(|_| Some(namespace)))
    }

    pub fn selects(&self, namespace: &str, labels: &BTreeMap<String, String>) -> bool {
        let get_label = |key: &str| labels.get(key).map(String::as_str);
        self.selects_namespace(namespace) && self.label_selector.as_ref().is_some_and(|each| each.matches(get_label))
    }
}

/// A container port. It uses no port of the Node if `port` is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct HostPort {
    #[serde(rename = "hostPort")]
    pub port: u16,
    #[serde(rename = "hostIP")]
    ip: String,
    protocol: String,
}

impl HostPort {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let is_wildcard = |port: &Self| matches!(&*port.ip, "" | "0.0.0.0");
        (self.port, &self.protocol) == (other.port, &other.protocol)
            && (self.ip == other.ip || is_wildcard(self) || is_wildcard(other))
    }
}
