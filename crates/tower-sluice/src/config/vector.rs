//! The `request` block of a Vector sink.

use std::{
    fmt::Debug,
    task::{Context, Poll},
    time::Duration,
};

use tower::{
    timeout::Timeout,
    util::{Either, option_layer},
};
use tower_layer::Layer;
use tower_service::Service;

use super::{
    AdaptiveConcurrencyLimitConfig,
    read::table,
    scalar::{Scalar, normalize},
};
use crate::{
    AdaptiveConcurrencyLimit, AdaptiveConcurrencyLimitLayer, Backpressure, BoxError, Classify,
    DefaultClassifier, InvalidSetting, LeakyBucket, LeakyBucketLayer, concurrency, leaky_bucket,
    macros::debug_fields,
};

/// Vector's defaults.
const NO_RATE_LIMIT: u64 = i64::MAX as u64;
const DEFAULT_PERIOD: Duration = Duration::from_secs(1);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_MAX_CONCURRENCY: usize = 200;

/// A fixed limit, or `None` for an adaptive one.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Concurrency(Option<usize>);

impl Scalar for Concurrency {
    const ALLOWED: &'static str = "adaptive, none or a whole number from 1";

    fn parse(text: &str) -> Option<Self> {
        match normalize(text).as_str() {
            "adaptive" => Some(Self(None)),
            "none" => Some(Self(Some(1))),
            _ => usize::parse(text).filter(|&limit| limit >= 1).map(|limit| Self(Some(limit))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Seconds(Duration);

impl Scalar for Seconds {
    const ALLOWED: &'static str = "a number of seconds above 0";

    fn parse(text: &str) -> Option<Self> {
        let number = f64::parse(text).and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        number.or_else(|| Duration::parse(text)).filter(|it| !it.is_zero()).map(Self)
    }
}

table! {
    struct AdaptiveConcurrency {
        initial_concurrency: usize,
        max_concurrency_limit: usize,
        decrease_ratio: f64,
        ewma_alpha: f64,
        rtt_deviation_scale: f64,
    }
}

table! {
    /// The `request` block of a [Vector](https://vector.dev) sink, as it is.
    ///
    /// It has `concurrency` (`adaptive`, `none` or a number), `adaptive_concurrency`,
    /// `rate_limit_num`, `rate_limit_duration_secs` and `timeout_secs`. `in_flight_limit` is the old
    /// name of `concurrency`. Any of `decrease_ratio`, `ewma_alpha` and `rtt_deviation_scale`
    /// selects [`Aimd`](crate::concurrency::Aimd).
    ///
    /// What it leaves out has Vector's general default, such as an adaptive limit of at most 200.
    /// Some of Vector's sinks have a default rate of their own, which you must write out.
    ///
    /// ```
    /// use tower_sluice::{DefaultClassifier, config::VectorRequestConfig};
    ///
    /// let config: VectorRequestConfig = toml::from_str("concurrency = 8\nretry_attempts = 5")?;
    /// assert_eq!(config.not_applied(), ["retry_attempts"]);
    /// let layer = config.build("logs", DefaultClassifier::default())?;
    /// assert_eq!(layer.limit_handle().snapshot().limit, 8);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub struct VectorRequestConfig {
        concurrency: Concurrency,
        in_flight_limit: Concurrency,
        adaptive_concurrency: AdaptiveConcurrency,
        rate_limit_num: u64,
        rate_limit_duration_secs: Seconds,
        timeout_secs: Seconds,
    }
    extra ignored: |key: &str| key == "headers" || key.starts_with("retry_");
}

impl VectorRequestConfig {
    /// The keys that were accepted and have no effect: `retry_*`, `headers`, `in_flight_limit` beside
    /// `concurrency`, and `adaptive_concurrency` beside a fixed limit. `build` logs them as a warning.
    pub fn not_applied(&self) -> Vec<&str> {
        let is_unused = self.fixed_limit().is_some() && self.adaptive_concurrency.is_some();
        let is_overruled = self.concurrency.is_some() && self.in_flight_limit.is_some();
        self.ignored
            .iter()
            .map(String::as_str)
            .chain(is_overruled.then_some("in_flight_limit"))
            .chain(is_unused.then_some("adaptive_concurrency"))
            .collect()
    }

    /// Builds the stack, with `name` on its metrics and `classifier` judging its results.
    ///
    /// # Errors
    ///
    /// If `name` is invalid, or a limit, the rate or a setting of `adaptive_concurrency` is out of
    /// its range. The error names the setting.
    pub fn build<C: Clone>(
        &self,
        name: &str,
        classifier: C,
    ) -> Result<VectorLayer<C>, InvalidSetting> {
        let adaptive = self.adaptive_concurrency.clone().filter(|_| self.fixed_limit().is_none());
        let adaptive = adaptive.unwrap_or_default();
        let default_max = DEFAULT_MAX_CONCURRENCY.max(adaptive.initial_concurrency.unwrap_or(1));
        let default_max = self.fixed_limit().is_none().then_some(default_max);
        let config = AdaptiveConcurrencyLimitConfig {
            concurrency: self.fixed_limit(),
            initial_concurrency: adaptive.initial_concurrency,
            max_concurrency_limit: adaptive.max_concurrency_limit.or(default_max),
            decrease_ratio: adaptive.decrease_ratio,
            ewma_alpha: adaptive.ewma_alpha,
            rtt_deviation_scale: adaptive.rtt_deviation_scale,
            ..Default::default()
        };
        let limit = AdaptiveConcurrencyLimitLayer::builder().name(name).config(&config)?;
        let limit = limit.classifier(classifier).build()?;

        let period = self.rate_limit_duration_secs.map_or(DEFAULT_PERIOD, |it| it.0);
        let bucket = self.rate_limit_num.filter(|&quota| quota < NO_RATE_LIMIT).map(|quota| {
            let bucket = LeakyBucketLayer::builder().name(name).rate(quota, period);
            bucket.backpressure().build().map_err(|error| error.renamed("rate_limit_num"))
        });
        let bucket = bucket.transpose()?;

        let keys = self.not_applied();
        if !keys.is_empty() {
            tracing::warn!(name, ?keys, "these settings of the request block are not applied");
        }
        Ok(VectorLayer {
            bucket,
            limit,
            timeout: self.timeout_secs.map_or(DEFAULT_TIMEOUT, |it| it.0),
        })
    }

    fn fixed_limit(&self) -> Option<usize> {
        self.concurrency.or(self.in_flight_limit)?.0
    }
}

/// A bucket if there is a rate limit, a concurrency limit, and a timeout. Both limiters use
/// back-pressure, so nothing is dropped.
#[derive(Clone)]
pub struct VectorLayer<C = DefaultClassifier> {
    bucket: Option<LeakyBucketLayer<Backpressure>>,
    limit: AdaptiveConcurrencyLimitLayer<Backpressure, C>,
    timeout: Duration,
}

debug_fields!(VectorLayer<C> { bucket, limit, timeout });

impl<C> VectorLayer<C> {
    /// The handle of the concurrency limit.
    pub fn limit_handle(&self) -> concurrency::Handle {
        self.limit.handle()
    }

    /// The handle of the bucket, if there is one.
    pub fn bucket_handle(&self) -> Option<leaky_bucket::Handle> {
        self.bucket.as_ref().map(LeakyBucketLayer::handle)
    }
}

type Limited<S, C> = AdaptiveConcurrencyLimit<Timeout<S>, Backpressure, C>;

type Stack<S, C> = Either<LeakyBucket<Limited<S, C>, Backpressure>, Limited<S, C>>;

impl<S, C: Clone> Layer<S> for VectorLayer<C> {
    type Service = VectorService<S, C>;

    fn layer(&self, inner: S) -> Self::Service {
        let limited = self.limit.layer(Timeout::new(inner, self.timeout));
        VectorService { stack: option_layer(self.bucket.as_ref()).layer(limited) }
    }
}

/// The service that a [`VectorLayer`] makes of `S`.
#[derive(Clone)]
pub struct VectorService<S, C = DefaultClassifier> {
    stack: Stack<S, C>,
}

debug_fields!(VectorService<S: Debug, C> { stack });

impl<S, C, Req> Service<Req> for VectorService<S, C>
where
    S: Service<Req, Error: Into<BoxError>>,
    C: Classify<S::Response, BoxError>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = <Stack<S, C> as Service<Req>>::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.stack.poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        self.stack.call(request)
    }
}
