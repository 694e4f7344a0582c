use taintsync_api::Effect;
use taintsync_core::{Taint, model::NodeView};

use crate::inspect::{
    Cluster, LazyReader, NodeForecast, NodeForecasts, PodEviction, forecast_nodes, predict_evictions,
};

pub(super) struct ClusterForecast<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) forecasts: NodeForecasts,
    pub(super) evictions: Vec<PodEviction>,
}

impl<'a> ClusterForecast<'a> {
    pub(super) async fn new(cluster: &'a Cluster, lazy_reader: &mut LazyReader) -> Self {
        let forecasts = lazy_reader.evaluate(|reader| forecast_nodes(cluster, reader)).await;
        let evictions = lazy_reader.evaluate(|reader| predict_evictions(&cluster.index, &forecasts, reader)).await;
        Self { cluster, forecasts, evictions }
    }

    pub(super) fn list_nodes(&self) -> impl Iterator<Item = (&NodeView, &NodeForecast)> {
        self.forecasts.iter().filter_map(|(name, forecast)| Some((self.cluster.index.node(name)?, forecast)))
    }

    pub(super) fn count_open_nodes(&self) -> usize {
        self.list_nodes().filter(|(node, forecast)| is_open(forecast.get_final_taints(node))).count()
    }
}

pub(super) fn is_open(taints: &[Taint]) -> bool {
    taints.iter().all(|taint| taint.effect == Effect::PreferNoSchedule)
}
