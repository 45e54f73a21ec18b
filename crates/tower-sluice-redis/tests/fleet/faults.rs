//! Real processes, while Redis is paused, restarted and flushed.

use tokio::time::{Instant, sleep};

use crate::{
    node::{Node, serve_if_node},
    server::*,
};

async fn all_go_on(nodes: &[Node]) {
    let before: Vec<_> = nodes.iter().map(Node::sent).collect();
    let have_sent =
        async || nodes.iter().zip(&before).all(|(node, before)| node.sent() > before + 20);
    eventually("every node went on", have_sent).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_fleet_rides_out_a_pause_a_restart_and_a_flush() {
    serve_if_node().await;
    let (mut redis, start) = (Redis::start().await, Instant::now());
    let test = "faults::a_fleet_rides_out_a_pause_a_restart_and_a_flush";
    let mut buckets = [(); 3].map(|()| Node::start(test, "bucket 300", &[&redis]));
    let mut warmups = [(); 3].map(|()| Node::start(test, "warmup 1000000", &[&redis]));
    all_go_on(&warmups).await;

    redis.signal("STOP");
    sleep(SECOND).await;
    redis.signal("CONT");
    all_go_on(&buckets).await;
    all_go_on(&warmups).await;

    // It comes back empty, so the day's budget must count as spent.
    redis.kill();
    sleep(SECOND).await;
    redis.resume().await;
    eventually("all saw the end", async || warmups.iter().all(Node::saw_the_end)).await;
    all_go_on(&buckets).await;
    let sent: usize = warmups.iter().map(Node::sent).sum();

    redis.command::<()>("FLUSHALL");
    all_go_on(&buckets).await;
    eventually("both keys were back", async || redis.command::<usize>("DBSIZE") == 2).await;
    all_go_on(&buckets).await;
    assert_eq!(warmups.iter_mut().map(Node::kill).sum::<usize>(), sent);
    let released: usize = buckets.iter_mut().map(Node::kill).sum();
    assert!(released as f64 <= 300.0 * start.elapsed().as_secs_f64());
}
