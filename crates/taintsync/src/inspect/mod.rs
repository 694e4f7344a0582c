//! Read-only access to a cluster for `plan`, `explain` and `status`, which call the same `decide` as the controller.

mod cluster;
mod eviction;
mod forecast;
mod installation;
mod lazy_reader;
mod session;

pub(crate) use self::{
    cluster::Cluster,
    eviction::{EvictionAction, PodEviction, predict_evictions},
    forecast::{NodeForecast, NodeForecasts, TaintChange, forecast_nodes},
    installation::Installation,
    lazy_reader::LazyReader,
    session::{Session, SessionFlags, is_controller_failure, list_nodes, read_condition},
};
