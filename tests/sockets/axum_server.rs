//! The layers in front of axum's handlers.

use axum::Router;
use futures_util::future::join_all;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn two_routes_and_fifty_connections_share_one_limit() {
    let meter = Meter::default();
    let routes = Router::new().route("/a", meter.route()).route("/b", meter.route());
    let server = serve(routes.layer(fixed(3).http().build().unwrap())).await;
    let calls = (0..50).map(|index| client().request(get(server, ["/a", "/b"][index % 2])));
    assert!(join_all(calls).await.into_iter().all(|response| response.unwrap().status() == 200));
    assert_eq!(meter.total(), 50);
    assert!(meter.peak() <= 3);
}
