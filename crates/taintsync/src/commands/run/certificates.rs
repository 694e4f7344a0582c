//! Self-signed webhook certificates: issued, shared through a Secret, injected as `caBundle` and renewed.
//!
//! Every replica does this. Each write is conditional, so they agree without a leader.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, TimeDelta, Utc};
use futures::StreamExt;
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::ValidatingWebhookConfiguration, core::v1::Secret},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{Client, ResourceExt};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use serde_json::{Value, json};
use taintsync_api::{Kind, names::GROUP};
use taintsync_controllers::client::{ApiClient, CallError, Collection, PatchKind, list_watch::watch_object};
use taintsync_core::support::Backoff;
use taintsync_webhooks::{Certificates, configuration};
use tokio::time::timeout;
use tracing::{info, warn};

const VALIDITY: Duration = Duration::from_hours(365 * 24);
const RENEW_AFTER: TimeDelta = TimeDelta::days(240);
/// Allows for an API server whose clock is behind.
const BACKDATING: Duration = Duration::from_hours(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);

const RENEW_AT: &str = "taintsync.dev/renew-at";
const ISSUED_FOR: &str = "taintsync.dev/issued-for";

pub(super) struct CertificateRotator {
    client: ApiClient,
    host: String,
    secret: Target,
    /// Each object, with the path of its `clientConfig`.
    ca_bundle_targets: Vec<(Target, &'static str)>,
    certificates: Arc<Certificates>,
}

struct Target {
    collection: Collection,
    name: String,
}

impl CertificateRotator {
    pub(super) fn new(client: &Client, service: &str, certificates: Arc<Certificates>) -> Self {
        let namespace = client.default_namespace();
        let target = |collection, name| Target { collection, name };
        let crds = Kind::ALL.map(|kind| {
            let crd = target(Collection::of::<CustomResourceDefinition>(None), format!("{}.{GROUP}", kind.plural()));
            (crd, "/spec/conversion/webhook/clientConfig")
        });
        let validating = target(Collection::of::<ValidatingWebhookConfiguration>(None), configuration::NAME.into());
        Self {
            client: ApiClient::new(client.clone(), 1),
            host: format!("{service}.{namespace}.svc"),
            secret: target(Collection::of::<Secret>(Some(namespace)), format!("{service}-tls")),
            ca_bundle_targets: crds.into_iter().chain([(validating, "/webhooks/0/clientConfig")]).collect(),
            certificates,
        }
    }

    pub(super) async fn run(self) -> Result<()> {
        let targets = self.ca_bundle_targets.iter().map(|(target, _)| target).chain([&self.secret]);
        let changes = targets.map(|target| watch_object(self.client.clone(), target.collection.clone(), &target.name));
        let mut changes = futures::stream::select_all(changes).ready_chunks(64);
        let (mut last_error, mut backoff) = (String::new(), Backoff::default());
        loop {
            let delay = match self.reconcile().await {
                Ok(renew_at) => {
                    backoff = Backoff::default();
                    (renew_at - Utc::now()).to_std().unwrap_or_default()
                }
                Err(error) => {
                    // Another replica wrote first. A failed `test` operation of a JSON Patch is `Invalid`.
                    let is_conflict = error.downcast_ref().is_some_and(|error: &CallError| {
                        error.has_status(|status| status.is_conflict() || status.is_invalid())
                    });
                    if std::mem::replace(&mut last_error, format!("{error:#}")) != last_error && !is_conflict {
                        warn!("cannot reconcile the webhook certificate: {last_error}");
                    }
                    backoff.next_delay(MAX_RETRY_DELAY)
                }
            };
            ensure!(!matches!(timeout(delay, changes.next()).await, Ok(None)), "the certificate watches have ended");
        }
    }

    async fn reconcile(&self) -> Result<DateTime<Utc>> {
        let secret = self.client.get::<Secret>(&self.secret.collection, &self.secret.name).await?;
        let secret = secret.with_context(|| format!("there is no Secret {}; create it, empty", self.secret.name))?;
        let data = |key: &str| secret.data.as_ref().and_then(|data| data.get(key)).map_or(&[][..], |value| &value.0);
        let is_usable = secret.annotations().get(ISSUED_FOR) == Some(&self.host)
            && ["ca.crt", "tls.crt", "tls.key"].iter().all(|key| !data(key).is_empty());
        let renew_at = secret.annotations().get(RENEW_AT).and_then(|text| text.parse::<DateTime<Utc>>().ok());
        let Some(renew_at) = renew_at.filter(|at| is_usable && Utc::now() < *at) else {
            self.issue_certificate(&secret, data("ca.crt")).await?;
            return Ok(Utc::now());
        };
        // The previous authority stays trusted, so replicas can switch to the new certificate one by one.
        let bundle = json!(ByteString([data("ca.crt"), data("previous-ca.crt")].concat()));
        for (target, path) in &self.ca_bundle_targets {
            let result = self.inject_ca_bundle(target, path, &bundle).await;
            result.with_context(|| format!("cannot inject caBundle into {}", target.name))?;
        }
        self.certificates.set(data("tls.crt"), data("tls.key"))?;
        Ok(renew_at)
    }

    async fn issue_certificate(&self, secret: &Secret, previous_ca: &[u8]) -> Result<()> {
        let now = std::time::SystemTime::now();
        let parameters = |name: &str, hosts: &[String]| {
            let mut parameters = CertificateParams::new(hosts)?;
            parameters.distinguished_name.push(DnType::CommonName, name);
            (parameters.not_before, parameters.not_after) = ((now - BACKDATING).into(), (now + VALIDITY).into());
            anyhow::Ok(parameters)
        };
        // The CA signs only this certificate, and its key is then discarded.
        let mut authority = parameters("taintsync webhook authority", &[])?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let mut leaf = parameters("taintsync webhook", std::slice::from_ref(&self.host))?;
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let patch = json!({
            "metadata": {
                "resourceVersion": secret.resource_version(),
                "annotations": {RENEW_AT: (Utc::now() + RENEW_AFTER).to_rfc3339(), ISSUED_FOR: self.host},
            },
            "data": {
                "tls.crt": ByteString(leaf.signed_by(&key, &authority)?.pem().into()),
                "tls.key": ByteString(key.serialize_pem().into()),
                "ca.crt": ByteString(authority.pem().into()),
                "previous-ca.crt": ByteString(previous_ca.into()),
            },
        });
        self.client.patch(&self.secret.collection, &self.secret.name, PatchKind::Merge, &patch).await?;
        info!("issued a certificate for {}", self.host);
        Ok(())
    }

    async fn inject_ca_bundle(&self, target: &Target, path: &str, bundle: &Value) -> Result<(), CallError> {
        let object = self.client.get::<Value>(&target.collection, &target.name).await?.unwrap_or_default();
        // A `clientConfig` for another Service belongs to another installation.
        let is_own_service = |config: &&Value| {
            let part = |name: &str| config["service"][name].as_str().unwrap_or_default();
            format!("{}.{}.svc", part("name"), part("namespace")) == self.host
        };
        if object.pointer(path).filter(is_own_service).is_some_and(|config| config["caBundle"] != *bundle) {
            let patch = json!([
                {"op": "test", "path": "/metadata/resourceVersion", "value": object["metadata"]["resourceVersion"]},
                {"op": "add", "path": format!("{path}/caBundle"), "value": bundle},
            ]);
            self.client.patch(&target.collection, &target.name, PatchKind::Json, &patch).await?;
        }
        Ok(())
    }
}
