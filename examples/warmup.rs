//! Moves traffic to a new backend. The windows here are a second long; real ones are hours or days.

mod support;

use std::time::Duration;

use axum::{Router, routing::get};
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
use tower_sluice::{
    WarmupRoutingLayer,
    http::BackendExtension,
    warmup::{Backend, Plan, Stage},
};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let backend = async || {
        let (client, url) =
            (client.clone(), support::serve(Router::new().route("/", get("hello"))).await?);
        let request = Request::get(url).body(String::new())?;
        Ok::<_, BoxError>(service_fn(move |()| client.request(request.clone())))
    };
    let (shared, dedicated) = (backend().await?, backend().await?);

    let plan = Plan::exponential(Stage::per(10, SECOND), 2.0, 3)?.min_stage_length(SECOND);
    let warmup = WarmupRoutingLayer::builder()
        .plan(plan)
        .dedicated(dedicated)
        .http()
        .on_result(BackendExtension::default())
        .build()?;
    let router = ServiceBuilder::new().layer(warmup).service(shared);

    let mut ticks = tokio::time::interval(SECOND / 200);
    for second in 0..4 {
        let mut dedicated = 0;
        for _ in 0..200 {
            ticks.tick().await;
            let response = router.clone().oneshot(()).await?;
            dedicated += u32::from(response.extensions().get() == Some(&Backend::Dedicated));
        }
        println!("second {second}: {dedicated} of 200 went to the dedicated backend");
    }
    Ok(())
}
