//! The classifier and the body hold, for reqwest's own types.

use reqwest::{Body, Response, ResponseBuilderExt};

use super::{BodyHold, HttpClassifier, QuotaHeaders, classifier::judge_error, quota_headers};
use crate::{
    Classify, Outcome, Quota,
    concurrency::{Hold, Slot},
};

impl<E: 'static> Classify<Response, E> for HttpClassifier {
    fn classify(&self, result: &Result<Response, E>) -> Outcome {
        match result {
            Ok(response) => self.classify_response(response.status(), response.headers()),
            Err(error) => judge_error(error),
        }
    }
}

impl<C: Classify<Response, E>, E> Classify<Response, E> for QuotaHeaders<C> {
    fn classify(&self, result: &Result<Response, E>) -> Outcome {
        self.0.classify(result)
    }

    fn quotas(&self, result: &Result<Response, E>) -> impl IntoIterator<Item = Quota> {
        let announced = result.iter().flat_map(|response| quota_headers::parse(response.headers()));
        announced.chain(self.0.quotas(result))
    }
}

/// The response stays a `reqwest::Response`, with the slot inside its body.
impl Hold<Response> for BodyHold {
    type Response = Response;

    fn hold(&self, response: Response, slot: Slot) -> Response {
        // The URL survives the conversions only as an extension, which only a builder can make.
        let mut with_url = http::Response::builder().url(response.url().clone());
        let mut held = self.hold(http::Response::from(response), slot).map(Body::wrap);
        held.extensions_mut()
            .extend(with_url.extensions_mut().map(std::mem::take).unwrap_or_default());
        held.into()
    }
}
