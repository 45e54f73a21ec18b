//! What idle keys take, and whether a very large table of them ever stalls a call.

use std::{num::NonZeroU32, time::Duration};

use governor::{Quota, RateLimiter};
use tokio::time::Instant;
use tower::BoxError;
use tower_sluice::LeakyBucketLayer;

use super::{SECOND, print_header};

const COUNTS: [usize; 2] = [10_000, 1_000_000];

/// The bytes a key, and the longest call, while `count` keys come once each.
fn fill(count: usize, call: impl Fn(&String) -> bool) -> (usize, Duration) {
    let mut longest = Duration::ZERO;
    let heap = allocation_counter::measure(|| {
        for key in (0..count).map(|number| format!("tenant-{number}")) {
            let start = Instant::now();
            assert!(call(&key), "a new key was refused");
            longest = longest.max(start.elapsed());
        }
    });
    (heap.bytes_current as usize / count, longest)
}

pub fn run() -> Result<(), BoxError> {
    print_header(&["Keys", "Limiter", "Bytes a key", "Longest call", "`set_rate`"]);
    for count in COUNTS {
        let bucket = LeakyBucketLayer::builder().rate(1, SECOND).max_keys(count).build()?;
        let (bytes, longest) = fill(count, |key| bucket.acquire().key(key).now().is_ok());
        let start = Instant::now();
        bucket.handle().set_rate(2, SECOND)?;
        println!("| {count} | **bucket** | {bytes} | {longest:.1?} | {:.1?} |", start.elapsed());

        let governor = RateLimiter::keyed(Quota::per_second(NonZeroU32::MIN));
        let (bytes, longest) = fill(count, |key| governor.check_key(key).is_ok());
        println!("| {count} | governor | {bytes} | {longest:.1?} | |");
    }
    Ok(())
}
