use anyhow::{Context, Result, ensure};
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, stream::BoxStream};
use http::{Method, Request, header::CONTENT_TYPE};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Value, json};

use crate::{
    objects::{self, MergePatch, PodState, collection_of, path_of},
    wait::wait_until,
};

/// An untyped Kubernetes client, so that tests can send objects that a typed client would reject.
#[derive(Clone)]
pub struct ApiClient {
    /// The underlying kube client.
    pub client: Client,
}

impl ApiClient {
    /// Creates a client that never retries.
    pub async fn new(kubeconfig: &Value) -> Result<Self> {
        let kubeconfig: Kubeconfig = serde_json::from_value(kubeconfig.clone())?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        (config.default_retry, config.proxy_url) = (false, None);
        Ok(Self { client: Client::try_from(config)? })
    }

    /// Sends a request. An error status is returned as [`kube::Error::Api`].
    pub async fn send_request(&self, method: Method, url: &str, content_type: &str, body: &Value) -> Result<Value> {
        let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
        let request = Request::builder().method(method).uri(url).header(CONTENT_TYPE, content_type).body(body)?;
        Ok(self.client.request(request).await?)
    }

    /// Reads a URL as text.
    pub async fn get_text(&self, url: &str) -> Result<String> {
        Ok(self.client.request_text(Request::get(url).body(Vec::new())?).await?)
    }

    /// Reads an object.
    pub async fn get(&self, path: &str) -> Result<Value> {
        self.send_request(Method::GET, path, "application/json", &Value::Null).await
    }

    /// Reads the objects of a collection.
    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        let mut list = self.get(path).await?;
        let items: Vec<Value> = serde_json::from_value(list["items"].take())?;
        // The list items of a built-in kind have no `apiVersion` or `kind`.
        let kind = list["kind"].as_str().and_then(|kind| kind.strip_suffix("List"));
        Ok(items.into_iter().map(|item| item.with(json!({"apiVersion": list["apiVersion"], "kind": kind}))).collect())
    }

    /// Creates an object, with strict field validation.
    pub async fn create(&self, object: &Value) -> Result<Value> {
        self.send_request(
            Method::POST,
            &format!("{}?fieldValidation=Strict", collection_of(object)),
            "application/json",
            object,
        )
        .await
    }

    /// Creates an object with `dryRun=All`.
    pub async fn dry_run_create(&self, object: &Value) -> Result<Value> {
        let url = format!("{}?fieldValidation=Strict&dryRun=All", collection_of(object));
        self.send_request(Method::POST, &url, "application/json", object).await
    }

    /// Applies an object with server-side apply, as the field manager `manager`.
    pub async fn apply_as(&self, manager: &str, object: &Value) -> Result<Value> {
        let url = format!("{}?fieldManager={manager}&force=true&fieldValidation=Strict", path_of(object));
        self.send_request(Method::PATCH, &url, "application/apply-patch+yaml", object).await
    }

    /// Applies an object with server-side apply.
    pub async fn apply(&self, object: &Value) -> Result<Value> {
        self.apply_as("testbed", object).await
    }

    /// Sends a JSON Patch if `patch` is a list, or else a merge patch.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        let content_type =
            if patch.is_array() { "application/json-patch+json" } else { "application/merge-patch+json" };
        self.send_request(Method::PATCH, path, content_type, patch).await
    }

    /// Deletes an object or a collection, with no grace period.
    pub async fn delete(&self, path: &str) -> Result<Value> {
        self.send_request(Method::DELETE, path, "application/json", &json!({"gracePeriodSeconds": 0})).await
    }

    /// Applies the documents of a YAML text, and waits until its CRDs are served.
    pub async fn apply_manifests(&self, yaml: &str) -> Result<()> {
        let objects: Vec<Value> = serde_saphyr::from_multiple(yaml)?;
        for object in &objects {
            self.apply(object).await?;
        }
        for crd in objects.iter().filter(|object| object["kind"] == "CustomResourceDefinition") {
            self.wait_until_served(crd).await?;
        }
        Ok(())
    }

    /// Waits until a CRD's stored version can be listed and watched.
    pub async fn wait_until_served(&self, crd: &Value) -> Result<()> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let spec = &crd["spec"];
        let stored = spec["versions"].as_array().into_iter().flatten().find(|version| version["storage"] == true);
        let version = text(&stored.context("the CRD has no storage version")?["name"]);
        let url =
            format!("/apis/{}/{version}/{}?resourceVersion=0", text(&spec["group"]), text(&spec["names"]["plural"]));
        wait_until(&format!("{url} is served"), async || self.get(&url).await.map(drop)).await
    }

    /// Waits until the object at `path` passes `check`, and returns it.
    pub async fn wait_for_object(&self, path: &str, check: impl Fn(&Value) -> bool) -> Result<Value> {
        wait_until(&format!("{path} is as expected"), async || {
            let mut object = self.get(path).await?;
            object["metadata"].as_object_mut().map(|metadata| metadata.remove("managedFields"));
            ensure!(check(&object), "the object is {object}");
            Ok(object)
        })
        .await
    }

    /// Waits until a declaration's current generation reports `reason`, and returns the condition's message.
    pub async fn wait_for_reason(&self, object: &Value, reason: &str) -> Result<String> {
        let object = self.wait_for_object(&path_of(object), |object| objects::reason(object) == Some(reason)).await?;
        Ok(objects::condition(&object)["message"].as_str().unwrap_or_default().into())
    }

    /// Watches a collection from its current resourceVersion. Each item is one JSON event.
    pub async fn watch(&self, path: &str) -> Result<BoxStream<'static, Result<String>>> {
        self.watch_from(path, &self.get_resource_version(path).await?).await
    }

    /// Returns a collection's current resourceVersion.
    pub async fn get_resource_version(&self, path: &str) -> Result<String> {
        let list = self.get(&format!("{path}?limit=1")).await?;
        Ok(list["metadata"]["resourceVersion"].as_str().context("the list has no resourceVersion")?.into())
    }

    /// Watches a collection from the resourceVersion `version`.
    pub async fn watch_from(&self, path: &str, version: &str) -> Result<BoxStream<'static, Result<String>>> {
        let request = Request::get(format!("{path}?watch=true&resourceVersion={version}")).body(Vec::new())?;
        Ok(self.client.request_stream(request).await?.lines().err_into().boxed())
    }

    /// Edits a Node's taints with optimistic locking, and retries on a conflict.
    pub async fn edit_taints(&self, node: &str, edit: impl Fn(&mut Vec<Value>)) -> Result<Value> {
        let path = objects::node_path(node);
        wait_until("the taints are edited", async || {
            let node = self.get(&path).await?;
            let mut taints = node["spec"]["taints"].as_array().cloned().unwrap_or_default();
            edit(&mut taints);
            let version = &node["metadata"]["resourceVersion"];
            self.patch(&path, &json!({"metadata": {"resourceVersion": version}, "spec": {"taints": taints}})).await
        })
        .await
    }

    /// Creates a Pod, and reports it Running and Ready as its kubelet would.
    pub async fn run_pod(&self, pod: &Value) -> Result<Value> {
        self.create(pod).await?;
        self.patch(&format!("{}/status", path_of(pod)), &json!({"status": PodState::Ready.status(pod)})).await
    }

    /// Lists the Pods with the label `app`, in all namespaces.
    pub async fn list_pods(&self, app: &str) -> Result<Vec<Value>> {
        self.list(&format!("/api/v1/pods?labelSelector=app%3D{app}")).await
    }

    /// Waits until exactly `count` Pods with the label `app` pass a check, and returns them.
    pub async fn wait_for_pods(&self, app: &str, count: usize, check: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
        wait_until(&format!("{count} Pods of {app} are as expected"), async || {
            let (passed, others): (Vec<_>, Vec<_>) = self.list_pods(app).await?.into_iter().partition(&check);
            let other = others.first().map(|pod| format!("; one of the others has {}", pod["status"]));
            ensure!(passed.len() == count, "the count is {}{}", passed.len(), other.unwrap_or_default());
            Ok(passed)
        })
        .await
    }

    /// Waits until exactly `count` Pods with the label `app` are Ready and not terminating, and returns them.
    pub async fn wait_for_ready_pods(&self, app: &str, count: usize) -> Result<Vec<Value>> {
        self.wait_for_pods(app, count, objects::is_ready).await
    }

    /// Makes the [`FakeKubelets`](crate::FakeKubelets) report `state` for a Pod, and waits until its status shows it.
    pub async fn set_pod_state(&self, pod: &Value, state: PodState) -> Result<Value> {
        self.patch(&path_of(pod), &state.annotation()).await?;
        self.wait_for_object(&path_of(pod), |pod| PodState::reported_by(pod) == Some(state)).await
    }
}
