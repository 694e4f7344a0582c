//! Registers both kinds with taintsync.

use futures::{Stream, StreamExt};
use kube::{Client, runtime::reflector::ObjectRef};
use taintsync_api::Kind;
use taintsync_controllers::{Controller, CustomKind, Declared, DeclaresTaints, Reports, Settings};

use crate::api::{Server, ServerGroup};

impl DeclaresTaints for Server {
    const ROLE: Kind = Kind::Machine;
    fn declared(self) -> Declared {
        let provider_id = self.status.and_then(|status| status.provider_id);
        Declared::by_provider_id(provider_id).taints(self.spec.taints).revision(self.spec.revision)
    }
}

impl DeclaresTaints for ServerGroup {
    const ROLE: Kind = Kind::MachineDeployment;
    fn declared(self) -> Declared {
        let (rollout, revision) = (self.spec.rollout.unwrap_or_default(), self.status.map(|status| status.revision));
        Declared::by_ownership().lists(self.spec.template.node).rollout(rollout).revision(revision)
    }
}

pub(crate) fn controller(client: Client) -> anyhow::Result<Controller> {
    let kinds = [CustomKind::of::<Server>(), CustomKind::of::<ServerGroup>()];
    let settings = Settings::for_kinds(client.default_namespace(), "example.com", kinds)?;
    Ok(Controller::new(client, settings))
}

pub(crate) fn changes<K: DeclaresTaints>(reports: &Reports) -> impl Stream<Item = ObjectRef<K>> + use<K> {
    reports.changes::<K>().map(|object| ObjectRef::new(&object.name).within(&object.namespace))
}
