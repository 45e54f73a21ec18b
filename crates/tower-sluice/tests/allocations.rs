//! Heap use, measured with a counting allocator.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future::{Future, Ready, ready},
    pin::pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use allocation_counter::measure;
use tower::{Layer, Service, service_fn, util::ServiceFn};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, WarmupRoutingLayer, concurrency::Fixed,
    leaky_bucket::Rate,
};

const SECOND: Duration = Duration::from_secs(1);

type Echo = ServiceFn<fn(u64) -> Ready<Result<u64, Infallible>>>;

fn echo() -> Echo {
    service_fn(|request| ready(Ok(request)))
}

/// A whole call on a fresh clone, which must not wait.
fn call(service: &(impl Service<u64> + Clone), request: u64) {
    let (mut service, cx) = (service.clone(), &mut Context::from_waker(Waker::noop()));
    assert!(service.poll_ready(cx).is_ready());
    assert!(pin!(service.call(request)).poll(cx).map(|result| result.is_ok()) == true.into());
}

#[track_caller]
fn assert_allocates_nothing(layer: impl Layer<Echo, Service: Service<u64> + Clone>) {
    let service = layer.layer(echo());
    let calls = |count| {
        for request in 0..count {
            // On a coarse clock, two calls in one tick would have to wait for the bucket.
            let start = tokio::time::Instant::now();
            while start.elapsed().is_zero() {}
            call(&service, request % 4);
        }
    };
    // The first requests register metrics and keys.
    calls(4);
    assert_eq!(measure(|| calls(20_000)).count_total, 0);
}

#[test]
fn a_call_that_does_not_wait_allocates_nothing() {
    let limit = AdaptiveConcurrencyLimitLayer::builder;
    assert_allocates_nothing(limit().build().unwrap());
    assert_allocates_nothing(limit().queue(10, SECOND).build().unwrap());
    assert_allocates_nothing(limit().queue(10, SECOND).key(|key: &u64| *key).build().unwrap());

    let bucket = || LeakyBucketLayer::builder().rate(1_000_000_000, SECOND);
    assert_allocates_nothing(bucket().build().unwrap());
    assert_allocates_nothing(bucket().backpressure().build().unwrap());

    let stack = limit().build().unwrap().and(bucket().build().unwrap());
    assert_allocates_nothing(stack.and(bucket().key(|key: &u64| *key).build().unwrap()));

    let warmup = || WarmupRoutingLayer::builder().dedicated(echo()).build().unwrap();
    assert_allocates_nothing(warmup());
    let finished = warmup();
    finished.handle().finish();
    assert_allocates_nothing(finished);
}

#[test]
fn a_permit_that_does_not_wait_allocates_nothing() {
    let limit = AdaptiveConcurrencyLimitLayer::builder().build().unwrap();
    let bucket = LeakyBucketLayer::builder().rate(1_000_000_000, SECOND).build().unwrap();
    let cx = &mut Context::from_waker(Waker::noop());
    let mut acquire = |count| {
        for key in (0..count).map(|request| request % 4) {
            assert!(pin!(limit.acquire().run(ready(Ok::<_, Infallible>(())))).poll(cx).is_ready());
            assert!(pin!(bucket.acquire().key(key).cost(0)).poll(cx).is_ready());
            assert!(limit.acquire().key(key).now().is_ok());
        }
    };
    acquire(4);
    assert_eq!(measure(|| acquire(20_000)).count_total, 0);
}

#[test]
fn an_idle_key_of_a_bucket_takes_at_most_256_bytes_even_after_it_had_a_waiter() {
    const COUNT: u64 = 10_000;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _timers = runtime.enter();
    let bucket = LeakyBucketLayer::builder().rate(1, 3_600 * SECOND).capacity(2).build().unwrap();
    let cx = &mut Context::from_waker(Waker::noop());
    let heap = measure(|| {
        for key in 0..COUNT {
            let acquire = || bucket.acquire().key(format_args!("tenant-{key}"));
            assert!(acquire().now().is_ok() && pin!(acquire()).poll(cx).is_pending());
        }
    });
    assert_eq!(bucket.handle().key_count() as u64, COUNT);
    assert!(heap.bytes_current as u64 <= 256 * COUNT, "{} each", heap.bytes_current as u64 / COUNT);
}

#[test]
fn a_waiter_takes_at_most_256_bytes_and_gives_them_back() {
    // Just past a power of two, where the list has the most room to spare.
    const COUNT: usize = (1 << 16) + 2;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _timers = runtime.enter();
    let bucket = LeakyBucketLayer::builder().rate(1, 3_600 * SECOND).capacity(COUNT);
    let (mut service, cx) =
        (bucket.build().unwrap().layer(echo()), &mut Context::from_waker(Waker::noop()));
    let mut waiters = Vec::new();
    let joined = measure(|| {
        waiters.reserve_exact(COUNT);
        for _ in 0..COUNT {
            assert!(service.poll_ready(cx).is_ready());
            waiters.push(service.call(0));
        }
    });
    assert_eq!(service.handle().snapshot().waiting, COUNT - 1);
    assert!(joined.bytes_current as usize <= 256 * COUNT, "{joined:?}");
    let left = measure(|| drop(waiters));
    assert!(joined.bytes_current + left.bytes_current < 8_192, "{left:?}");
}

#[test]
fn a_million_tenants_that_pass_through_a_standing_queue_leave_nothing_behind() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _timers = runtime.enter();
    let limit = AdaptiveConcurrencyLimitLayer::builder().algorithm(Fixed::new(1));
    let limit = limit.queue(10, 3_600 * SECOND).fair_by(|tenant: &u64| *tenant);
    let service = limit.grace(3_600 * SECOND).build().unwrap().layer(echo());
    let (mut open, cx) = (VecDeque::new(), &mut Context::from_waker(Waker::noop()));
    let heap = measure(|| {
        for tenant in 0..1_000_000 {
            let mut service = service.clone();
            assert!(service.poll_ready(cx).is_ready());
            open.push_back(Box::pin(service.call(tenant)));
            if open.len() == 10 {
                let served = open.pop_front().unwrap().as_mut().poll(cx);
                assert!(matches!(served, Poll::Ready(Ok(_))));
            }
        }
    });
    assert!(heap.bytes_max < 64 * 1_024, "{heap:?}");
}

#[test]
fn ten_thousand_warm_ups_take_at_most_two_kibibytes_each() {
    const COUNT: u64 = 10_000;
    let builder = || WarmupRoutingLayer::builder().dedicated(echo());
    let mut layers = Vec::with_capacity(COUNT as usize);
    let as_layers = measure(|| {
        layers.extend((0..COUNT).map(|_| builder().build().unwrap()));
        layers.iter().for_each(|layer| call(&layer.layer(echo()), 0));
    });
    let keyed =
        builder().key(|key: &u64| format!("mx{key}.example")).build().unwrap().layer(echo());
    let as_keys = measure(|| (0..COUNT).for_each(|key| call(&keyed, key)));
    for each in [as_layers, as_keys].map(|it| it.bytes_current / COUNT as i64) {
        // The feature adds a second handle to each of a warm-up's 12 series.
        let most = 2_048 + if cfg!(feature = "metrics-024") { 12 * 16 } else { 0 };
        assert!((256..=most).contains(&each), "{each} bytes each");
    }
}

#[cfg(feature = "file-store")]
#[test]
fn they_do_with_a_store_too() {
    let directory = tempfile::tempdir().unwrap();
    let store =
        tower_sluice::warmup::store::FileStore::open(directory.path().join("state")).unwrap();
    let builder =
        WarmupRoutingLayer::builder().store(store).key(|key: &u64| format!("mx{key}.example"));
    let handle = builder.dedicated(echo()).build().unwrap().handle();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let heap = measure(|| {
        (0..10_000).for_each(|key| drop(handle.for_key(format!("mx{key}.example"))));
        runtime.block_on(async {
            handle.sync().await.unwrap();
            while runtime.metrics().num_alive_tasks() > 0 {
                tokio::task::yield_now().await;
            }
        });
    });
    assert!(
        (256..=2_048).contains(&(heap.bytes_current / 10_000)),
        "{} bytes each",
        heap.bytes_current / 10_000
    );
}

#[test]
fn keys_with_ever_new_rates_take_bounded_memory() {
    let rates = |key: &str| Some(vec![Rate::new(1, SECOND * (3_600 + key.parse::<u32>().ok()?))]);
    let layer =
        LeakyBucketLayer::builder().rate(1, SECOND).max_keys(10).rates_for(rates).build().unwrap();
    let heap = measure(|| (0..20_000).for_each(|key| drop(layer.acquire().key(key).now())));
    assert!(heap.bytes_current < 2_000_000, "{heap:?}");
}
