//! A control plane with workload controllers, shared by several test cases because it is slow to start.

use std::{cell::Cell, panic::AssertUnwindSafe, rc::Rc};

use anyhow::{Result, ensure};
use futures::{FutureExt, future::LocalBoxFuture};
use taintsync_testbed::{PodDelays, WorkloadControllers, objects::NODES};

use super::{history::History, test_case::TestCase, test_cluster::TestCluster};

pub(crate) struct SharedCluster {
    _workloads: WorkloadControllers,
    pub(crate) cluster: Rc<TestCluster>,
    nodes: Rc<History>,
    test_case_count: Cell<usize>,
}

/// A test case's name and function.
pub(crate) type NamedTestCase = (&'static str, fn(TestCase) -> LocalBoxFuture<'static, Result<()>>);

/// Runs these functions concurrently under one controller, each with its own [`TestCase`].
macro_rules! run_test_cases {
    ($($function:ident),+ $(,)?) => {
        $crate::harness::shared_cluster::run_in_shared_cluster(&[$((stringify!($function), |case| Box::pin($function(case)))),+]).await
    };
}
pub(crate) use run_test_cases;

/// Returns the test cases whose name contains `filter`, and fails if there is none.
pub(super) fn select_test_cases(cases: &[NamedTestCase], filter: &str) -> Result<Vec<NamedTestCase>> {
    let selected: Vec<_> = cases.iter().copied().filter(|(name, _)| name.contains(filter)).collect();
    let names: Vec<_> = cases.iter().map(|(name, _)| name).collect();
    ensure!(!selected.is_empty(), "TAINTSYNC_TEST_FILTER is {filter:?}, which matches none of {names:?}");
    Ok(selected)
}

/// Runs the test cases that `TAINTSYNC_TEST_FILTER` selects, and reports every failure.
pub(crate) async fn run_in_shared_cluster(cases: &[NamedTestCase]) -> Result<()> {
    let cases = select_test_cases(cases, &std::env::var("TAINTSYNC_TEST_FILTER").unwrap_or_default())?;
    let shared = SharedCluster::start().await?;
    let _controller = shared.cluster.start_controller(&[]).await?;
    let runs = cases.iter().map(async |(name, function)| {
        let result = AssertUnwindSafe(async { function(shared.create_test_case().await?).await }).catch_unwind().await;
        let error = result.unwrap_or_else(|_| Err(anyhow::anyhow!("an assertion failed; see above"))).err()?;
        Some(format!("\n{name}: {error:#}"))
    });
    let failures: String = futures::future::join_all(runs).await.into_iter().flatten().collect();
    ensure!(failures.is_empty(), "test cases failed:{failures}");
    Ok(())
}

impl SharedCluster {
    /// Starts the cluster, without taintsync.
    pub(crate) async fn start() -> Result<Self> {
        let cluster = TestCluster::new().await?;
        let workloads = cluster.start_workload_controllers(PodDelays::from_millis(50, 50)).await?;
        let nodes = History::record(&cluster, NODES).await?.into();
        Ok(Self { _workloads: workloads, cluster: cluster.into(), nodes, test_case_count: 0.into() })
    }

    pub(crate) async fn create_test_case(&self) -> Result<TestCase> {
        self.test_case_count.update(|count| count + 1);
        TestCase::new(format!("case{}", self.test_case_count.get()), self.cluster.clone(), self.nodes.clone()).await
    }
}
