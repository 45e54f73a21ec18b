//! The classifier and the body hold, for reqwest's own types.

use reqwest::{Body, Response, ResponseBuilderExt};

use super::{BodyHold, HttpClassifier, classifier::judge_error};
use crate::{
    Classify, Outcome,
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
