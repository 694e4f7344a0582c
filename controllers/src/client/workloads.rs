//! Lists and watches the objects of a `PodIndex`.

use std::sync::Arc;

use k8s_openapi::api::{
    apps::v1::{Deployment, ReplicaSet, StatefulSet},
    core::v1::{PersistentVolume, PersistentVolumeClaim, Pod, ReplicationController},
    policy::v1::PodDisruptionBudget,
};
use taintsync_core::{
    index::{WorkloadObject, WorkloadResource},
    model::PodView,
};

use super::{
    collection::Collection,
    error::CallError,
    list_watch::{WatchStream, list_and_watch},
    request::ApiClient,
};

/// Evaluates `$body` with the collection of `$resource`, and the function that converts each of its objects.
macro_rules! with_collection {
    ($resource:expr, |$collection:ident, $convert:ident| $body:expr) => {{
        let resource: WorkloadResource = $resource;
        let to_controller = move |view| Some(WorkloadObject::Controller(resource.controller_kind()?, view));
        macro_rules! evaluate {
            ($kind:ty, $function:expr) => {{
                let ($collection, $convert) = (Collection::of::<$kind>(None), $function);
                $body
            }};
        }
        match resource {
            WorkloadResource::Pods => evaluate!(Pod, to_pod_object),
            WorkloadResource::Pdbs => evaluate!(PodDisruptionBudget, |pdb| Some(WorkloadObject::Pdb(pdb))),
            WorkloadResource::Deployments => evaluate!(Deployment, to_controller),
            WorkloadResource::ReplicaSets => evaluate!(ReplicaSet, to_controller),
            WorkloadResource::StatefulSets => evaluate!(StatefulSet, to_controller),
            WorkloadResource::ReplicationControllers => evaluate!(ReplicationController, to_controller),
            WorkloadResource::Claims => evaluate!(PersistentVolumeClaim, |claim| Some(WorkloadObject::Claim(claim))),
            WorkloadResource::Volumes => evaluate!(PersistentVolume, |volume| Some(WorkloadObject::Volume(volume))),
        }
    }};
}

pub fn to_pod_object(pod: PodView) -> Option<WorkloadObject> {
    Some(WorkloadObject::Pod(Arc::new(pod)))
}

pub async fn list_workload_objects(
    client: &ApiClient,
    resource: WorkloadResource,
) -> Result<Vec<WorkloadObject>, CallError> {
    with_collection!(resource, |collection, convert| Ok(client.list(&collection, None, convert).await?.items))
}

pub(crate) fn watch_workload_objects(client: ApiClient, resource: WorkloadResource) -> WatchStream<WorkloadObject> {
    with_collection!(resource, |collection, convert| list_and_watch(client, collection, convert))
}
