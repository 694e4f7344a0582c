//! Paginated lists.

use bytes::Bytes;
use futures::future::try_join_all;
use kube::core::params::{ListParams, VersionMatch};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use tokio::task::JoinSet;

use super::{
    collection::Collection,
    error::CallError,
    request::{ApiClient, PartialObject},
};

/// The approximate size of each page after the first. It bounds the memory for Nodes and the round trips for Machines.
const PAGE_BYTES: usize = 1 << 20;

/// The objects of a collection at one resourceVersion.
#[derive(Debug)]
pub struct Listing<T> {
    pub resource_version: u64,
    pub items: Vec<T>,
}

impl<T> Listing<T> {
    /// The list of a kind that is not installed.
    pub(crate) fn empty() -> Self {
        Self { resource_version: 0, items: Vec::new() }
    }
}

#[derive(Clone, Copy)]
enum Representation {
    Full,
    MetadataOnly,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: ListMeta,
    /// An empty metadata-only list has `null` here.
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ListMeta {
    resource_version: String,
    r#continue: String,
}

struct RawPage {
    bytes: Bytes,
    resource_version: u64,
    next_page: Option<ListParams>,
}

impl ApiClient {
    /// Lists `collection` consistently, or at the `exact_version`. `convert` reduces or drops each object as its page
    /// arrives, so that the full objects are never all in memory.
    pub async fn list<Raw: DeserializeOwned, T>(
        &self,
        collection: &Collection,
        exact_version: Option<u64>,
        convert: impl Fn(Raw) -> Option<T>,
    ) -> Result<Listing<T>, CallError> {
        let params = collection.params.clone();
        let params = match exact_version {
            Some(version) => params.at(&version.to_string()).matching(VersionMatch::Exact),
            None => params,
        };
        self.list_pages(collection, params, Representation::Full, convert).await
    }

    /// Lists the union of `selections`, or all of `fallback` if the server does not support their selectors.
    pub(crate) async fn list_union<Raw: DeserializeOwned, T>(
        &self,
        selections: &[Collection],
        fallback: &Collection,
        exact_version: Option<u64>,
        convert: impl Fn(Raw) -> Option<T>,
    ) -> Result<Listing<T>, CallError> {
        match try_join_all(selections.iter().map(|selection| self.list(selection, exact_version, &convert))).await {
            // Kubernetes 1.30 has no field selectors for custom resources.
            Err(error) if error.code() == Some(400) => self.list(fallback, exact_version, &convert).await,
            Err(error) => Err(error),
            Ok(listings) => Ok(Listing {
                resource_version: listings.iter().map(|listing| listing.resource_version).min().unwrap_or_default(),
                items: listings.into_iter().flat_map(|listing| listing.items).collect(),
            }),
        }
    }

    /// Returns the highest resourceVersion among the objects of `collection`, or 0 if it is empty.
    pub(crate) async fn get_max_object_version(&self, collection: &Collection) -> Result<u64, CallError> {
        let get_version = |object: PartialObject| Some(object.metadata.resource_version());
        let listing = self.list_pages(collection, collection.params.clone(), Representation::MetadataOnly, get_version);
        Ok(listing.await?.items.into_iter().max().unwrap_or_default())
    }

    /// Returns the resourceVersion that a list of `collection` has now.
    pub(super) async fn get_list_version(&self, collection: &Collection) -> Result<u64, CallError> {
        let params = collection.params.clone().limit(1);
        Ok(fetch_page(self.clone(), collection.clone(), params, Representation::MetadataOnly).await?.resource_version)
    }

    async fn list_pages<Raw: DeserializeOwned, T>(
        &self,
        collection: &Collection,
        first_page: ListParams,
        representation: Representation,
        convert: impl Fn(Raw) -> Option<T>,
    ) -> Result<Listing<T>, CallError> {
        let fetch = |params| fetch_page(self.clone(), collection.clone(), params, representation);
        let (mut page, mut items) = (fetch(first_page).await?, Vec::new());
        loop {
            // On a multi-threaded runtime, the next page is fetched while this one is decoded.
            let mut prefetch: JoinSet<_> = page.next_page.map(fetch).into_iter().collect();
            let objects = serde_json::from_slice::<Page<Raw>>(&page.bytes)?.items;
            drop(page.bytes);
            items.extend(objects.into_iter().flatten().filter_map(&convert));
            page = match prefetch.join_next().await {
                Some(result) => result.map_err(|error| CallError::Connection(error.into()))??,
                None => return Ok(Listing { resource_version: page.resource_version, items }),
            };
        }
    }
}

async fn fetch_page(
    client: ApiClient,
    collection: Collection,
    params: ListParams,
    representation: Representation,
) -> Result<RawPage, CallError> {
    let request = match representation {
        Representation::Full => collection.request.list(&params)?,
        Representation::MetadataOnly => collection.request.list_metadata(&params)?,
    };
    let bytes = client.read(&collection, request).await?;
    let Page::<IgnoredAny> { metadata, items } = serde_json::from_slice(&bytes)?;
    let limit = u32::try_from(PAGE_BYTES * items.unwrap_or_default().len() / bytes.len()).unwrap_or(u32::MAX).max(50);
    let next_page = (!metadata.r#continue.is_empty()).then(|| params.limit(limit).continue_token(&metadata.r#continue));
    Ok(RawPage {
        bytes,
        resource_version: metadata.resource_version.parse().map_err(|_| CallError::Decode)?,
        next_page,
    })
}
