use std::sync::Arc;

use taintsync_core::model::Scope;

use super::{metrics::Metrics, readiness::Readiness};
use crate::{
    client::{ApiClient, leadership::Leadership},
    engine::ReportUpdate,
    settings::Settings,
};

/// What the tasks of one controller share.
pub(crate) struct Shared {
    pub(crate) settings: Arc<Settings>,
    /// The cluster that stores the declarations.
    pub(crate) management: ApiClient,
    pub(crate) leadership: Leadership,
    pub(crate) metrics: Metrics,
    pub(crate) readiness: Readiness,
    pub(crate) publish_report: Box<ReportSink>,
}

/// The address of the `Arc` identifies the cluster task that sends the update.
type ReportSink = dyn Fn(&Arc<Scope>, ReportUpdate) + Send + Sync;
