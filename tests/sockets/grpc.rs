//! A generated tonic client over the layers, against a real tonic server.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{
    StreamExt,
    future::join_all,
    stream::{self, BoxStream},
};
use tonic::{
    Code, Request, Response, Status,
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_client::HealthClient,
    health_server::{Health, HealthServer},
};
use tower::{Layer, ServiceBuilder};
use tower_sluice::{
    LeakyBucketLayer, Outcome, RejectReason, Rejected, WarmupRoutingLayer, grpc::GrpcRequest,
    http::BodyHold,
};

use crate::support::*;

const SHORT: Duration = Duration::from_millis(50);

/// Does what the request's `service` field says, and records each request's `grpc-timeout`.
#[derive(Clone, Default)]
struct Puppet(Arc<Mutex<Vec<Option<String>>>>);

impl Puppet {
    async fn obey(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<HealthCheckResponse, Status> {
        let timeout =
            request.metadata().get("grpc-timeout").map(|it| it.to_str().unwrap().to_owned());
        self.0.lock().unwrap().push(timeout);
        match request.get_ref().service.as_str() {
            "ok" => Ok(HealthCheckResponse::default()),
            "hang" => std::future::pending().await,
            "pushback" => {
                let mut status = Status::resource_exhausted("later");
                status.metadata_mut().insert("grpc-retry-pushback-ms", "30000".parse().unwrap());
                Err(status)
            }
            code => Err(Status::new(Code::from_i32(code.parse().unwrap()), "as asked")),
        }
    }

    async fn serve(&self, mut server: Server) -> SocketAddr {
        let (listener, address) = listen().await;
        tokio::spawn(
            server
                .add_service(HealthServer::new(self.clone()))
                .serve_with_incoming(TcpIncoming::from(listener)),
        );
        address
    }

    async fn channel(&self) -> Channel {
        channel(self.serve(Server::builder()).await)
    }

    fn timeouts(&self) -> Vec<Option<String>> {
        self.0.lock().unwrap().clone()
    }
}

#[tonic::async_trait]
impl Health for Puppet {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        self.obey(request).await.map(Response::new)
    }

    /// One message first, so that the status comes in the trailers of an HTTP 200.
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let this = self.clone();
        let last = stream::once(async move { this.obey(request).await });
        Ok(Response::new(stream::iter([Ok(HealthCheckResponse::default())]).chain(last).boxed()))
    }
}

fn channel(address: SocketAddr) -> Channel {
    Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy()
}

fn ask(what: &str) -> Request<HealthCheckRequest> {
    Request::new(HealthCheckRequest { service: what.into() })
}

fn ask_within(what: &str, timeout: Duration) -> Request<HealthCheckRequest> {
    let mut request = ask(what);
    request.set_timeout(timeout);
    request
}

#[tokio::test]
async fn statuses_are_classified_in_headers_and_in_trailers() {
    let outcomes = Outcomes::default();
    let mut client = HealthClient::new(
        outcomes.builder().grpc().build().unwrap().layer(Puppet::default().channel().await),
    );
    for (what, expected) in [
        ("ok", Outcome::Success),
        ("8", Outcome::OVERLOAD),
        ("14", Outcome::OVERLOAD),
        ("4", Outcome::OVERLOAD),
        ("1", Outcome::Ignore),
        ("5", Outcome::Ignore),
        ("pushback", Outcome::Overload { retry_after: Some(Duration::from_secs(30)) }),
    ] {
        assert_eq!(client.check(ask(what)).await.is_ok(), what == "ok");
        let messages: Vec<_> = client.watch(ask(what)).await.unwrap().into_inner().collect().await;
        assert_eq!(messages.last().unwrap().is_ok(), what == "ok");
        assert_eq!(outcomes.take(), [Some(expected); 2], "{what}");
    }
}

#[tokio::test]
async fn tonics_own_timeouts_and_a_refused_connection_are_overload() {
    let (outcomes, puppet, (_socket, refusing)) =
        (Outcomes::default(), Puppet::default(), refusing_port());
    let layer = outcomes.builder().grpc().build().unwrap();
    for (channel, request, code) in [
        (puppet.channel().await, ask_within("hang", 10 * SHORT), Code::Cancelled),
        (
            channel(puppet.serve(Server::builder().timeout(SHORT)).await),
            ask("hang"),
            Code::Cancelled,
        ),
        (channel(refusing), ask("ok"), Code::Unavailable),
    ] {
        assert_eq!(
            HealthClient::new(layer.layer(channel)).check(request).await.unwrap_err().code(),
            code
        );
        assert_eq!(outcomes.take(), [Some(Outcome::OVERLOAD)]);
    }
}

#[tokio::test]
async fn our_refusal_is_resource_exhausted_and_pushback_pauses_the_bucket() {
    let bucket = LeakyBucketLayer::builder()
        .rate(1_000, Duration::from_secs(1))
        .max_wait(SHORT * 100)
        .grpc();
    let mut client =
        HealthClient::new(bucket.build().unwrap().layer(Puppet::default().channel().await));
    assert_eq!(client.check(ask("pushback")).await.unwrap_err().message(), "later");
    let status = client.check(ask("ok")).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_eq!(Rejected::find(&status).unwrap().reason(), RejectReason::WaitTooLong);
}

#[tokio::test]
async fn time_in_the_queue_counts_against_the_timeout_and_an_expired_request_is_never_sent() {
    let (puppet, layer) = (
        Puppet::default(),
        fixed(1).hold(BodyHold::until_end()).grpc().queue(9, HOUR).build().unwrap(),
    );
    let mut client = HealthClient::new(layer.layer(puppet.channel().await));
    let mut stream = client.watch(ask("hang")).await.unwrap().into_inner();
    stream.message().await.unwrap();

    let mut patient = client.clone();
    let patient =
        tokio::spawn(async move { patient.check(ask_within("ok", Duration::from_secs(90))).await });
    while layer.handle().snapshot().waiting == 0 {
        tokio::task::yield_now().await;
    }
    assert_eq!(
        client.check(ask_within("ok", SHORT)).await.unwrap_err().code(),
        Code::DeadlineExceeded
    );
    drop(stream);
    patient.await.unwrap().unwrap();

    let timeouts: Vec<_> = puppet.timeouts().into_iter().flatten().collect();
    let [timeout] = &timeouts[..] else { panic!("{timeouts:?}") };
    assert!(
        timeout.strip_suffix('u').unwrap().parse::<u128>().unwrap()
            <= 90_000_000 - SHORT.as_micros()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn all_three_layers_work_over_channels_which_must_never_be_called_unready() {
    let (shared, dedicated) = (Puppet::default(), Puppet::default());
    let limit = || fixed(2).grpc().queue(1_000, HOUR).build().unwrap();
    let warmup =
        WarmupRoutingLayer::builder().grpc().dedicated(limit().layer(dedicated.channel().await));
    let bucket =
        LeakyBucketLayer::builder().rate(5_000, Duration::from_secs(1)).max_wait(HOUR).grpc();
    let stack = ServiceBuilder::new()
        .layer(warmup.build().unwrap())
        .layer(bucket.build().unwrap())
        .layer(limit());
    let client = HealthClient::new(stack.service(shared.channel().await));

    let calls = vec![client; 200]
        .into_iter()
        .map(|mut client| tokio::spawn(async move { client.check(ask("ok")).await }));
    assert!(join_all(calls).await.into_iter().all(|result| result.unwrap().is_ok()));
    assert!(
        !dedicated.timeouts().is_empty()
            && shared.timeouts().len() + dedicated.timeouts().len() == 200
    );
}

#[tokio::test]
async fn a_stack_has_keys_reads_trailers_and_takes_its_wait_off_the_timeout_once() {
    const TIMEOUT: Duration = Duration::from_secs(90);
    let (puppet, outcomes) = (Puppet::default(), Outcomes::default());
    let bucket = || LeakyBucketLayer::builder().max_wait(HOUR).grpc();
    let per_method = bucket().rate(1, 4 * SHORT).key(|it: &GrpcRequest| it.uri().path().to_owned());
    let stack = (per_method.build().unwrap())
        .and(bucket().rate(1_000, Duration::from_secs(1)).build().unwrap())
        .and(outcomes.builder().grpc().build().unwrap());
    let mut client = HealthClient::new(stack.layer(puppet.channel().await));

    let _: Vec<_> = client.watch(ask("14")).await.unwrap().into_inner().collect().await;
    assert_eq!(outcomes.take(), [Some(Outcome::OVERLOAD)]);
    let start = tokio::time::Instant::now();
    client.check(ask("ok")).await.unwrap();
    client.check(ask_within("ok", TIMEOUT)).await.unwrap();
    let sent = puppet.timeouts().pop().flatten().unwrap();
    let left = Duration::from_micros(sent.strip_suffix('u').unwrap().parse().unwrap());
    assert!(start.elapsed() >= 4 * SHORT && TIMEOUT - left <= start.elapsed(), "{sent}");
}

#[tokio::test]
async fn a_servers_own_limit_ignores_what_handlers_answer_and_refuses_with_a_status() {
    let limit = fixed(1).grpc_server().queue(0, HOUR).build().unwrap();
    let (puppet, (listener, address)) = (Puppet::default(), listen().await);
    let server = Server::builder().layer(limit).add_service(HealthServer::new(puppet.clone()));
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    let mut client = HealthClient::new(channel(address));

    assert_eq!(client.check(ask("pushback")).await.unwrap_err().message(), "later");
    client.check(ask("ok")).await.unwrap();

    let mut hanging = client.clone();
    tokio::spawn(async move { hanging.check(ask("hang")).await });
    while puppet.timeouts().len() < 3 {
        tokio::time::sleep(SHORT).await;
    }
    assert_eq!(client.check(ask("ok")).await.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(puppet.timeouts().len(), 3);
}
