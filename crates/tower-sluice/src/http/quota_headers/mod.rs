//! The headers in which providers say what is left of a quota.

mod families;
mod ietf;

use std::time::Duration;

use http::{HeaderMap, Response, header::AGE};

use super::{
    headers::{number, text},
    retry_after,
};
use crate::{Classify, Outcome, Quota};

/// No quota is known to be for longer than a month.
const LONGEST_RESET: Duration = Duration::from_secs(32 * 86_400);

/// A classifier that also reads quotas from a response's headers. It leaves the verdict to `C`.
///
/// A bucket's [`follow_quota_headers`](crate::leaky_bucket::Builder::follow_quota_headers) makes one.
///
/// | Headers | Sent by | Quota |
/// |---|---|---|
/// | `RateLimit`, `RateLimit-Policy` | the IETF draft | a window for each policy |
/// | `RateLimit-{Limit,Remaining,Reset}` | older drafts, GitLab | a window |
/// | `x-ratelimit-{limit,remaining,reset,reset-after}` | GitHub, Discord | a window |
/// | `x-rate-limit-{limit,remaining,reset}` | X | a window |
/// | `x-ratelimit-{limit,remaining,reset}-{requests,tokens}` | OpenAI | refilling |
/// | `anthropic-ratelimit-{requests,tokens,input-tokens,output-tokens}-*` | Anthropic | refilling |
/// | `x-shopify-shop-api-call-limit` | Shopify | refilling, in 20 s |
///
/// A reset may be seconds, a duration such as `6m0s`, or a time: seconds or milliseconds since the
/// epoch, or RFC 3339. A time is read against the response's `Date`, if it has one.
///
/// A quota is ignored if it is malformed or negative, has more left than its limit, was reset over
/// 5 s ago, resets in over 32 days, or comes from a cache. With no reset it is ignored too, unless
/// nothing is left, which is then taken to last for 60 s.
#[derive(Clone, Debug, Default)]
pub struct QuotaHeaders<C>(pub(super) C);

impl<C: Classify<Response<B>, E>, B, E> Classify<Response<B>, E> for QuotaHeaders<C> {
    fn classify(&self, result: &Result<Response<B>, E>) -> Outcome {
        self.0.classify(result)
    }

    fn quotas(&self, result: &Result<Response<B>, E>) -> impl IntoIterator<Item = Quota> {
        result.iter().flat_map(|response| parse(response.headers())).chain(self.0.quotas(result))
    }
}

pub(super) fn parse(headers: &HeaderMap) -> impl Iterator<Item = Quota> {
    let is_cached = text(headers, AGE.as_str()).and_then(number).is_some_and(|age| age > 0.0);
    let is_sane =
        move |quota: &Quota| !is_cached && quota.is_consistent() && quota.reset <= LONGEST_RESET;
    ietf::quotas(headers).chain(families::quotas(headers)).filter(is_sane).map(|mut quota| {
        if !quota.refills && quota.reset.is_zero() {
            // It was rounded down, and the window has less than a second to go.
            quota.reset = Duration::from_secs(1);
        }
        if !quota.refills && quota.remaining == 0 {
            quota.reset = retry_after::parse(headers).unwrap_or(quota.reset);
        }
        quota
    })
}

/// The time until no window that has run out is closed any more, if one has.
pub(super) fn exhausted_for(headers: &HeaderMap) -> Option<Duration> {
    parse(headers).filter(|it| !it.refills && it.remaining == 0).map(|it| it.reset).max()
}
