//! Following a provider's quota, against mocks of a fixed window and of a refilling bucket.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::{Duration, UNIX_EPOCH},
};

use http::Response;
use tokio::time::{Instant, sleep};
use tower_sluice::{
    LeakyBucketLayer, Queue,
    http::{HttpClassifier, QuotaHeaders},
    leaky_bucket::Builder,
};

use crate::{bucket::bucket, http_classifier::response, support::*};

type Follower = LeakyBucketLayer<Queue, QuotaHeaders<HttpClassifier>>;

fn following(builder: Builder) -> Follower {
    builder.http().follow_quota_headers().build().unwrap()
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    GitHub,
    /// The same, but it announces each reset a second early.
    Early,
    /// Tokens, with requests that cost up to so many.
    OpenAi(u64),
}

struct Provider {
    kind: Kind,
    quota: u64,
    period: Duration,
    started: Instant,
    left: f64,
    counted_at: f64,
}

impl Provider {
    /// The server's clock is an hour off ours, and its windows don't start with the test.
    fn answer(&mut self, cost: u64) -> Response<()> {
        let now = 1_700_003_600.4 + self.started.elapsed().as_secs_f64();
        let (quota, period) = (self.quota as f64, self.period.as_secs_f64());
        let window = |time: f64| (time / period).floor();
        self.left = match self.kind {
            Kind::GitHub | Kind::Early if window(now) > window(self.counted_at) => quota,
            Kind::GitHub | Kind::Early => self.left,
            Kind::OpenAi(_) => quota.min(self.left + (now - self.counted_at) * quota / period),
        };
        self.counted_at = now;
        let is_allowed = self.left >= cost as f64;
        self.left -= if is_allowed { cost as f64 } else { 0.0 };
        let (suffix, refusal, reset) = match self.kind {
            Kind::GitHub => ("", 403, format!("{}", (window(now) + 1.0) * period)),
            Kind::Early => ("", 403, format!("{}", (window(now) + 1.0) * period - 1.0)),
            Kind::OpenAi(_) => {
                ("-tokens", 429, format!("{:.0}ms", 1e3 * period * (1.0 - self.left / quota)))
            }
        };
        Response::builder()
            .status(if is_allowed { 200 } else { refusal })
            .header("date", httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs_f64(now)))
            .header(format!("x-ratelimit-limit{suffix}"), self.quota)
            .header(format!("x-ratelimit-remaining{suffix}"), self.left as u64)
            .header(format!("x-ratelimit-reset{suffix}"), reset)
            .body(())
            .unwrap()
    }
}

/// Runs busy callers at ten times the quota for 20 periods, while another program uses `others` of
/// it. Returns the share of our requests that was refused, and the share that we used of what was left.
async fn contend(
    kind: Kind,
    quota: u64,
    period: Duration,
    others: f64,
    rtt: Duration,
) -> (f64, f64) {
    const PERIODS: u32 = 20;
    let provider =
        Provider { kind, quota, period, started: Instant::now(), left: 0.0, counted_at: 0.0 };
    let (provider, counts) = (Arc::new(Mutex::new(provider)), Arc::new(Mutex::new([0; 3])));
    let most = if let Kind::OpenAi(most) = kind { most } else { 1 };
    let layer = following(LeakyBucketLayer::builder().rate(10 * quota, period).max_wait(DAY));
    let caller = |seed| {
        let (layer, provider, counts) = (layer.clone(), provider.clone(), counts.clone());
        let mut rng = fastrand::Rng::with_seed(seed);
        tokio::spawn(async move {
            loop {
                let cost = rng.u64(1..=most);
                let call = async {
                    sleep(rtt.min(ms(100)).mul_f64(rng.f64())).await;
                    let response = provider.lock().unwrap().answer(cost);
                    sleep(rtt.mul_f64(rng.f64())).await;
                    Ok::<_, Infallible>(response)
                };
                let status = layer.acquire().cost(cost).run(call).await.unwrap().unwrap().status();
                let [sent, refused, used] = &mut *counts.lock().unwrap();
                *sent += 1;
                if status == 200 { *used += cost } else { *refused += 1 }
            }
        })
    };
    let callers: Vec<_> = (0..64).map(caller).collect();
    let (start, mut rng, cost) = (Instant::now(), fastrand::Rng::with_seed(99), most.div_ceil(2));
    let (mut next, mut used_early) = (start, None);
    while start.elapsed() < PERIODS * period {
        if start.elapsed() >= 2 * period {
            used_early.get_or_insert(counts.lock().unwrap()[2]);
        }
        if others > 0.0 {
            provider.lock().unwrap().answer(cost);
            next += period.mul_f64((0.5 + rng.f64()) * cost as f64 / (others * quota as f64));
        } else {
            next += period;
        }
        tokio::time::sleep_until(next).await;
    }
    callers.iter().for_each(|it| it.abort());
    // The quota starts full, which would flatter the first periods.
    let left_to_us = (1.0 - others) * quota as f64 * f64::from(PERIODS - 2);
    let [sent, refused, used] = counts.lock().unwrap().map(|it| it as f64);
    (refused / sent, (used - used_early.unwrap() as f64) / left_to_us)
}

#[tokio::test(start_paused = true)]
async fn at_ten_times_the_rate_little_is_refused_and_what_others_leave_is_used() {
    let mut misses = Vec::new();
    for (kind, quota, period, rtt) in [
        (Kind::GitHub, 5_000, HOUR, ms(300)),
        (Kind::GitHub, 60, HOUR, ms(300)),
        (Kind::Early, 100, MINUTE, ms(100)),
        (Kind::GitHub, 600, MINUTE, ms(100)),
        (Kind::GitHub, 100, MINUTE, ms(100)),
        (Kind::GitHub, 100, 10 * SECOND, ms(50)),
        (Kind::GitHub, 2_000, 10 * SECOND, ms(100)),
        (Kind::OpenAi(1), 600, MINUTE, SECOND),
        (Kind::OpenAi(1), 60, MINUTE, SECOND),
        (Kind::OpenAi(1), 100, 10 * SECOND, ms(50)),
        (Kind::OpenAi(2_000), 90_000, MINUTE, 5 * SECOND),
        (Kind::OpenAi(4_000), 40_000, MINUTE, 5 * SECOND),
    ] {
        for others in [0.5, 0.0] {
            let (refused, used) = contend(kind, quota, period, others, rtt).await;
            let line = format!(
                "{kind:?}, {quota} per {period:?}, others {others}: refused {refused:.4}, used {used:.3}"
            );
            println!("{line}");
            misses.extend((refused > 0.01 || used < 0.9).then_some(line));
        }
    }
    assert_eq!(misses, [""; 0]);
}

async fn told(layer: &Follower, key: &str, remaining: &str, reset: &str) {
    let headers = [("x-ratelimit-remaining", remaining), ("x-ratelimit-reset", reset)];
    layer.acquire().key(key).run(async { response(200, &headers) }).await.unwrap().unwrap();
}

fn at_once(layer: &Follower, key: &str) -> (usize, Duration) {
    let count = (0..).take_while(|_| layer.acquire().key(key).now().is_ok()).count();
    let wait = layer.acquire().key(key).now().unwrap_err().retry_after().unwrap();
    (count, ms(wait.as_secs_f64().mul_add(1e3, 0.5) as u64))
}

#[tokio::test(start_paused = true)]
async fn each_key_follows_its_own_quota_under_the_configured_ceiling() {
    let layer = following(bucket(10));
    told(&layer, "short", "5", "10").await;
    told(&layer, "ample", "5000", "10").await;
    sleep(SECOND).await;
    assert_eq!(
        ["short", "ample", "new"].map(|key| at_once(&layer, key).1),
        [2_000, 100, 100].map(ms)
    );
    assert_eq!(layer.handle().snapshot_for("short").unwrap().quotas[0].remaining, 5);
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_kept_for_up_to_half_of_what_remains() {
    let layer = following(LeakyBucketLayer::builder().rate(5_000, HOUR).burst(100));
    told(&layer, "ample", "4999", "3600").await;
    told(&layer, "short", "30", "600").await;
    assert_eq!(["ample", "short"].map(|key| at_once(&layer, key).0), [99, 10]);
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_was_overtaken_is_not_believed() {
    let layer = following(bucket(10));
    let late = async {
        sleep(SECOND).await;
        response(200, &[("x-ratelimit-remaining", "1000"), ("x-ratelimit-reset", "30")])
    };
    _ = tokio::join!(layer.acquire().key("a").run(late), told(&layer, "a", "0", "30"));
    assert_eq!(at_once(&layer, "a"), (0, ms(29_100)));
}

#[tokio::test(start_paused = true)]
async fn an_empty_quota_is_asked_again_after_max_pause_and_lapses_if_it_is_not_confirmed() {
    let layer = following(bucket(10).max_pause(5 * SECOND));
    told(&layer, "a", "0", "2000000").await;
    for expected in [(0, 5 * SECOND), (1, 5 * SECOND), (1, ms(100))] {
        assert_eq!(at_once(&layer, "a"), expected);
        sleep(5 * SECOND).await;
    }
}

#[test]
fn a_later_classifier_that_ends_the_following_is_warned_of() {
    let logs = Logs::capture();
    following(bucket(1));
    assert_eq!(logs.lines_with("WARN").len(), 0);
    bucket(1).follow_quota_headers().http().build().unwrap();
    assert_eq!(logs.lines_with("follow_quota_headers").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_reset_within_the_buckets_own_period_is_waited_out() {
    let layer = following(LeakyBucketLayer::builder().rate(5_000, HOUR));
    told(&layer, "expected", "0", "2400").await;
    told(&layer, "odd", "0", "86400").await;
    assert_eq!(["expected", "odd"].map(|key| at_once(&layer, key).1), [40 * MINUTE, MINUTE]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_refused_further_in_uses_none_of_the_quota() {
    let (layer, inner) = (following(bucket(10)), bucket(1).build().unwrap());
    told(&layer, "a", "2", "20").await;
    sleep(SECOND).await;
    for _ in 0..5 {
        let refused = async { Err::<Response<()>, _>(inner.acquire().cost(2).now().unwrap_err()) };
        layer.acquire().key("a").run(refused).await.unwrap().unwrap_err();
    }
    assert_eq!(at_once(&layer, "a"), (1, 10 * SECOND));
}

fn tokens_left(remaining: f64) -> Result<Response<()>, Infallible> {
    let (reset, remaining) =
        (format!("{:.0}ms", 2.0 * (30_000.0 - remaining)), format!("{remaining:.0}"));
    let limit = ("x-ratelimit-limit-tokens", "30000");
    response(
        200,
        &[
            limit,
            ("x-ratelimit-remaining-tokens", &remaining),
            ("x-ratelimit-reset-tokens", &reset),
        ],
    )
}

#[tokio::test(start_paused = true)]
async fn small_requests_in_flight_are_not_taken_for_as_large_as_the_first_answered() {
    let layer = following(bucket(1_000_000).burst(1_000_000));
    let first = async {
        (0..20).for_each(|_| drop(layer.acquire().cost(10).now().unwrap()));
        tokens_left(20_000.0)
    };
    layer.acquire().cost(10_000).run(first).await.unwrap().unwrap();
    layer.acquire().cost(10_000).now().unwrap();
}

#[tokio::test(start_paused = true)]
async fn estimates_are_not_held_against_a_provider_that_counts_real_costs() {
    let layer = following(bucket(1_000_000).max_wait(DAY));
    let provider = Arc::new(Mutex::new((30_000.0, Instant::now(), [0, 0])));
    let caller = || async {
        loop {
            let call = async {
                let answer = {
                    let (left, counted_at, [served, refused]) = &mut *provider.lock().unwrap();
                    let refilled = 500.0 * counted_at.elapsed().as_secs_f64();
                    (*left, *counted_at) = (f64::min(*left + refilled, 30_000.0), Instant::now());
                    if *left >= 400.0 {
                        (*left, *served) = (*left - 400.0, *served + 1);
                    } else {
                        *refused += 1;
                    }
                    tokens_left(*left)
                };
                sleep(20 * SECOND).await;
                answer
            };
            layer.acquire().cost(4_000).run(call).await.unwrap().unwrap();
        }
    };
    _ = tokio::time::timeout(HOUR, futures_util::future::join_all((0..40).map(|_| caller()))).await;
    let [served, refused] = provider.lock().unwrap().2;
    assert!(served >= 4_050 && refused <= 45, "{served} of 4,500, and {refused} refused");
}
