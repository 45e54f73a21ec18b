//! A generated tonic client over a limited channel.

use std::time::Duration;

use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{BoxError, ServiceBuilder};
use tower_sluice::{AdaptiveConcurrencyLimitLayer, LeakyBucketLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let url = format!("http://{}", incoming.local_addr()?);
    let (_reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(Server::builder().add_service(health).serve_with_incoming(incoming));

    let rate = LeakyBucketLayer::builder().rate(10, Duration::from_secs(1)).grpc().build()?;
    let limit = AdaptiveConcurrencyLimitLayer::builder().grpc().build()?;
    let channel = ServiceBuilder::new()
        .layer(rate.and(limit))
        .service(Channel::from_shared(url)?.connect().await?);
    let client = HealthClient::new(channel);

    // The last two could not leave within their timeout, so they are refused at once.
    let calls = (0..5).map(async |number| {
        let mut request = tonic::Request::new(HealthCheckRequest::default());
        request.set_timeout(Duration::from_millis(280));
        match client.clone().check(request).await {
            Ok(reply) => println!("{number}: {:?}", reply.into_inner().status()),
            Err(status) => println!("{number}: {:?}, {}", status.code(), status.message()),
        }
    });
    futures_util::future::join_all(calls).await;
    Ok(())
}
