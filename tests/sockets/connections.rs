//! What the errors of real connections count as: HTTP/2's, and those of connecting.

use std::{io, net::SocketAddr};

use bytes::Bytes;
use h2::Reason;
use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{
        Client,
        connect::{HttpConnector, dns::Name},
    },
    rt::{TokioExecutor, TokioIo},
};
use tokio::{net::TcpStream, sync::mpsc};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Outcome, http::BodyHold};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Reset(Reason),
    GoAway(Reason),
    ResetInBody(Reason),
}

/// Answers one request with `fault`. A body is reset when the sender is dropped.
async fn faulty_server(fault: Fault) -> (SocketAddr, mpsc::Sender<()>) {
    let ((listener, address), (sender, mut has_headers)) = (listen().await, mpsc::channel(1));
    tokio::spawn(async move {
        let mut connection =
            h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
        let (_request, mut respond) = connection.accept().await.unwrap().unwrap();
        match fault {
            Fault::Reset(reason) => respond.send_reset(reason),
            Fault::GoAway(reason) => connection.abrupt_shutdown(reason),
            Fault::ResetInBody(reason) => {
                let mut body = respond.send_response(Response::new(()), false).unwrap();
                body.send_data(Bytes::from_static(&[0]), false).unwrap();
                tokio::spawn(async move {
                    has_headers.recv().await;
                    body.send_reset(reason);
                });
            }
        }
        while let Some(Ok(_)) = connection.accept().await {}
    });
    (address, sender)
}

const FAULTS: [(Fault, Outcome); 6] = [
    (Fault::Reset(Reason::REFUSED_STREAM), Outcome::OVERLOAD),
    (Fault::Reset(Reason::ENHANCE_YOUR_CALM), Outcome::OVERLOAD),
    (Fault::Reset(Reason::PROTOCOL_ERROR), Outcome::Ignore),
    (Fault::GoAway(Reason::ENHANCE_YOUR_CALM), Outcome::OVERLOAD),
    (Fault::ResetInBody(Reason::INTERNAL_ERROR), Outcome::OVERLOAD),
    (Fault::ResetInBody(Reason::CANCEL), Outcome::OVERLOAD),
];

#[tokio::test]
async fn a_refused_or_reset_stream_is_overload_over_http_and_grpc() {
    for (fault, expected) in FAULTS {
        let (outcomes, (server, headers)) = (Outcomes::default(), faulty_server(fault).await);
        let limit = outcomes.builder().http().hold(BodyHold::until_end()).build().unwrap();
        let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
        if let Ok(response) = limit.layer(client).oneshot(get(server, "/")).await {
            drop(headers);
            response.into_body().collect().await.unwrap_err();
        }

        let (server, headers) = faulty_server(fault).await;
        let channel =
            tonic::transport::Endpoint::new(format!("http://{server}")).unwrap().connect_lazy();
        let client = outcomes.builder().grpc().build().unwrap().layer(channel);
        if let Ok(response) = client.oneshot(Request::new(tonic::body::Body::empty())).await {
            drop(headers);
            response.into_body().collect().await.unwrap_err();
        }
        assert_eq!(outcomes.take(), [Some(expected); 2], "{fault:?}");
    }
}

#[tokio::test]
async fn a_graceful_goaway_is_not_overload() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    const GOAWAY_BEFORE_ANY_STREAM: [u8; 17] = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    const HEADERS: u8 = 1;

    let (listener, server) = listen().await;
    tokio::spawn(async move {
        let mut stream = listener.accept().await.unwrap().0;
        stream.read_exact(&mut [0; 24]).await.unwrap();
        stream.write_all(&SETTINGS).await.unwrap();
        let mut head = [0; 9];
        while stream.read_exact(&mut head).await.is_ok() {
            stream.read_exact(&mut vec![0; head[2].into()]).await.unwrap();
            if head[3] == HEADERS {
                stream.write_all(&GOAWAY_BEFORE_ANY_STREAM).await.unwrap();
            }
        }
    });
    let outcomes = Outcomes::default();
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
    outcomes
        .builder()
        .http()
        .build()
        .unwrap()
        .layer(client)
        .oneshot(get(server, "/"))
        .await
        .unwrap_err();
    assert_eq!(outcomes.take(), [Some(Outcome::Ignore)]);
}

#[tokio::test]
async fn any_failure_to_connect_is_overload() {
    struct NoSuchName;

    impl reqwest::dns::Resolve for NoSuchName {
        fn resolve(&self, _: reqwest::dns::Name) -> reqwest::dns::Resolving {
            Box::pin(async { Err("no such name".into()) })
        }
    }

    const URL: &str = "http://backend.invalid";
    let (outcomes, builder) = (Outcomes::default(), Client::builder(TokioExecutor::new()));
    let limit = outcomes.builder().http().build().unwrap();
    let request = || Request::get(URL).body(String::new()).unwrap();

    let resolver =
        service_fn(async |_: Name| Err::<std::iter::Empty<SocketAddr>, _>("no such name"));
    let client = builder.build(HttpConnector::new_with_resolver(resolver));
    limit.layer(client).oneshot(request()).await.unwrap_err();

    // rustls reports a bad certificate so.
    let tls = |_: Uri| {
        std::future::ready(Err::<TokioIo<TcpStream>, _>(io::Error::from(
            io::ErrorKind::InvalidData,
        )))
    };
    limit.layer(builder.build(service_fn(tls))).oneshot(request()).await.unwrap_err();

    let client = reqwest::Client::builder().no_proxy().dns_resolver(NoSuchName).build().unwrap();
    limit.layer(client.clone()).oneshot(client.get(URL).build().unwrap()).await.unwrap_err();
    assert_eq!(outcomes.take(), [Some(Outcome::OVERLOAD); 3]);
}
