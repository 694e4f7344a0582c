use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Resource,
    core::{ApiResource, DynamicObject, GroupVersionKind, Request, params::ListParams},
};

/// The objects of one resource, optionally restricted to a namespace and by selectors.
#[derive(Clone, Debug)]
pub struct Collection {
    pub(super) request: Request,
    /// The selectors, and the size of the first page.
    pub(super) params: ListParams,
    resource: String,
}

impl Collection {
    pub fn of<K: Resource<DynamicType = ()>>(namespace: Option<&str>) -> Self {
        Self::dynamic(&K::api_version(&()), &K::plural(&()), namespace)
    }

    pub fn dynamic(api_version: &str, plural: &str, namespace: Option<&str>) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, ""), plural);
        let request = Request::new(DynamicObject::url_path(&resource, namespace));
        let resource = if group.is_empty() { plural.into() } else { format!("{plural}.{group}") };
        Self { request, params: ListParams::default().limit(200), resource }
    }

    /// The plural and the API group, as kubectl spells them: `nodes`, `replicasets.apps`.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    pub fn nodes() -> Self {
        Self::of::<Node>(None)
    }

    pub fn pods_on(node: &str) -> Self {
        Self::of::<Pod>(None).with_field("spec.nodeName", node)
    }

    /// For taintsync's Machines: one collection for those with `provider_id`, and one for those that name `node`.
    pub(crate) fn select_machines_of(&self, node: &str, provider_id: Option<&str>) -> Vec<Self> {
        let by_provider_id = provider_id.map(|id| self.clone().with_field("spec.providerID", id));
        by_provider_id.into_iter().chain([self.clone().with_field("spec.nodeName", node)]).collect()
    }

    pub(crate) fn with_name(self, name: &str) -> Self {
        // Up to Kubernetes 1.31 the limit is passed to the store, and kine rejects a higher one for a single object.
        Self { params: self.params.limit(1), ..self }.with_field("metadata.name", name)
    }

    pub(crate) fn with_field(self, field: &str, value: &str) -> Self {
        let value = value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        Self { params: self.params.fields(&format!("{field}={value}")), ..self }
    }

    #[must_use]
    pub fn with_labels(self, selector: &str) -> Self {
        Self { params: self.params.labels(selector), ..self }
    }
}
