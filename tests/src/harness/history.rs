use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use anyhow::{Result, ensure};
use futures::StreamExt;
use serde_json::{Value, json};
use taintsync_testbed::{
    ApiClient,
    objects::{app_of, is_ready, name, taints_of},
    wait_until,
};
use tokio::task::JoinSet;

use super::objects::{DRAINING, STARTUP, has_taint, resource_version};

/// Every version of every object of a collection, in the server's order.
pub(crate) struct History {
    api: ApiClient,
    path: String,
    events: Arc<Mutex<Vec<Value>>>,
    /// The number of leading events that represent the objects of the initial list.
    initial_count: usize,
    _recorder: JoinSet<()>,
}

fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap()
}

impl History {
    /// Lists the collection at `path`, and records its watch events from then on.
    pub(crate) async fn record(api: &ApiClient, path: &str) -> Result<Self> {
        let list = api.get(path).await?;
        let added = list["items"].as_array().unwrap().iter().map(|object| json!({"type": "ADDED", "object": object}));
        let (initial_count, events) = (added.len(), Arc::new(Mutex::new(added.collect::<Vec<_>>())));
        let (mut recorder, mut last) = (JoinSet::new(), resource_version(&list));
        let (own_api, own_path, log) = (api.clone(), path.to_owned(), events.clone());
        recorder.spawn(async move {
            loop {
                let Ok(mut lines) = own_api.watch_from(&own_path, &last.to_string()).await else {
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                    continue;
                };
                while let Some(Ok(event)) = lines.next().await.map(|line| anyhow::Ok(line?.parse::<Value>()?)) {
                    assert_ne!(event["object"]["code"], 410, "versions were missed");
                    if event["type"] != "ERROR" {
                        last = resource_version(&event["object"]);
                        log.lock().unwrap().push(event);
                    }
                }
            }
        });
        Ok(Self { api: api.clone(), path: path.into(), events, initial_count, _recorder: recorder })
    }

    /// Returns the events, once the watch has caught up with a new list.
    pub(crate) async fn get_events(&self) -> Result<Vec<Value>> {
        let list = self.api.get(&self.path).await?;
        let listed = list["items"].as_array().unwrap();
        let (newest, present) =
            (listed.iter().map(resource_version).max(), listed.iter().map(uid).collect::<HashSet<_>>());
        wait_until("the history is current", async || {
            let events = self.events.lock().unwrap();
            ensure!(events.iter().map(|event| resource_version(&event["object"])).max() >= newest);
            let last: HashMap<_, _> = events.iter().map(|event| (uid(&event["object"]), event)).collect();
            for (uid, event) in last {
                let is_deleted =
                    !present.contains(uid) && resource_version(&event["object"]) <= resource_version(&list);
                ensure!(
                    !is_deleted || event["type"] == "DELETED",
                    "{} has no DELETED event yet",
                    name(&event["object"])
                );
            }
            Ok(events.clone())
        })
        .await
    }

    /// The versions of one object.
    pub(crate) async fn get_versions(&self, object_name: &str) -> Result<Vec<Value>> {
        let objects = self.get_events().await?.into_iter().map(|mut event| event["object"].take());
        let versions: Vec<_> = objects.filter(|object| name(object) == object_name).collect();
        ensure!(!versions.is_empty(), "{object_name} was never seen");
        Ok(versions)
    }

    /// The successive taint lists of a Node, each joined by spaces.
    pub(crate) async fn get_taint_lists(&self, node: &str) -> Result<Vec<String>> {
        let mut lists: Vec<_> = self.get_versions(node).await?.iter().map(|node| taints_of(node).join(" ")).collect();
        lists.dedup();
        Ok(lists)
    }

    /// Like [`Self::get_taint_lists`], without the lists that contain the startup taint.
    pub(crate) async fn get_initialized_taint_lists(&self, node: &str) -> Result<Vec<String>> {
        Ok(self.get_taint_lists(node).await?.into_iter().filter(|list| !list.contains(STARTUP)).collect())
    }

    /// The minimum number of Ready Pods of `app` in this history of Pods. Terminating Pods are not Ready.
    pub(crate) async fn get_min_ready_count(&self, app: &str) -> Result<usize> {
        let (events, mut ready, mut counts) = (self.get_events().await?, HashSet::new(), vec![0]);
        for event in &events {
            let pod = &event["object"];
            if event["type"] != "DELETED" && app_of(pod) == app && is_ready(pod) {
                ready.insert(uid(pod));
            } else {
                ready.remove(uid(pod));
            }
            counts.push(ready.len());
        }
        Ok(*counts[self.initial_count..].iter().min().unwrap())
    }

    /// The maximum number of Nodes that passed `filter` and were draining at the same time.
    pub(crate) async fn get_max_draining_count(&self, filter: impl Fn(&Value) -> bool) -> Result<usize> {
        let (mut draining, mut max_count) = (HashSet::new(), 0);
        for event in self.get_events().await?.iter().filter(|event| filter(&event["object"])) {
            let node = name(&event["object"]).to_owned();
            if event["type"] != "DELETED" && has_taint(&event["object"], DRAINING) {
                draining.insert(node);
            } else {
                draining.remove(&node);
            }
            max_count = max_count.max(draining.len());
        }
        Ok(max_count)
    }
}
