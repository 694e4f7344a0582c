/// The body is not a review, so there is no uid for the response.
#[derive(Debug, thiserror::Error)]
#[error("this is not a review: {0}")]
pub struct BadReview(#[from] serde_json::Error);

/// The envelope of both kinds of review.
#[derive(serde::Deserialize)]
pub(crate) struct Review<Request> {
    pub(crate) request: Request,
}
