//! A fleet's bucket against a local one, over nodes, rates, demands and distances.

use std::{
    future::IntoFuture,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::try_join_all};
use tokio::time::{Instant, sleep};
use tower::BoxError;
use tower_sluice::LeakyBucketLayer;
use tower_sluice_redis::Fleet;

use super::{SECOND, poisson, redis::Redis};

const DEMANDS: [f64; 4] = [0.5, 1.0, 2.0, 10.0];

/// How long a leased slot can be used after its time, which is a term of the burst bound.
const LIFETIME: f64 = 0.2;

/// Cells run side by side, up to this many arrivals a second in all.
const ARRIVALS_AT_ONCE: f64 = 6_000.0;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The rates a second.
    #[arg(long, value_delimiter = ',', default_values = ["1", "10", "100", "1000", "10000"])]
    rates: Vec<u32>,
    /// The numbers of nodes.
    #[arg(long, value_delimiter = ',', default_values = ["2", "20", "200"])]
    nodes: Vec<usize>,
    /// The round trips to Redis.
    #[arg(long, value_delimiter = ',', default_values = ["0ms", "20ms", "100ms"])]
    round_trips: Vec<humantime::Duration>,
    /// How long a request may wait.
    #[arg(long, default_value = "500ms")]
    max_wait: humantime::Duration,
    /// A cell lasts for this many slots, but from 2 s to 5 minutes.
    #[arg(long, default_value_t = 1_000)]
    slots: u32,
}

#[derive(Clone, Copy)]
struct Cell<'a> {
    rate: u32,
    demand: f64,
    nodes: &'a [Fleet],
    round_trip: Duration,
}

struct Figures {
    of_local: f64,
    /// The fullest span, as a share of what the burst bound allows in it.
    of_bound: f64,
}

pub async fn run(options: &Options) -> Result<(), BoxError> {
    let (redis, mut fleets) = (Redis::start().await?, Vec::new());
    for &round_trip in &options.round_trips {
        let url = redis.url(*round_trip).await?;
        let count = options.nodes.iter().copied().max().unwrap_or(0);
        let nodes: Result<Vec<_>, _> = (0..count).map(|_| Fleet::builder(&url).build()).collect();
        fleets.push((*round_trip, nodes?));
    }
    let mut cells = Vec::new();
    for &rate in &options.rates {
        for &count in &options.nodes {
            for (round_trip, nodes) in &fleets {
                let (nodes, round_trip) = (&nodes[..count], *round_trip);
                cells.extend(DEMANDS.map(|demand| Cell { rate, demand, nodes, round_trip }));
            }
        }
    }

    let (mut results, mut load) = (Vec::new(), 0.0);
    let arrivals = |cell: &Cell<'_>| cell.demand * f64::from(cell.rate);
    let batches = cells.chunk_by(|last, next| {
        load += arrivals(last);
        let fits = load + arrivals(next) <= ARRIVALS_AT_ONCE;
        load = if fits { load } else { 0.0 };
        fits
    });
    for batch in batches {
        results.extend(try_join_all(batch.iter().map(|cell| measure(*cell, options))).await?);
    }

    let trips: Vec<_> =
        options.round_trips.iter().map(|it| format!("{} ms away", it.as_millis())).collect();
    println!("| Rate | Nodes | {} | Of the bound |", trips.join(" | "));
    println!("|{}", "---|".repeat(trips.len() + 3));
    let per_row = DEMANDS.len() * trips.len();
    for (cells, row) in cells.chunks(per_row).zip(results.chunks(per_row)) {
        let column = |figures: &[Figures]| {
            let percents: Vec<_> =
                figures.iter().map(|it| format!("{:.0}", 100.0 * it.of_local)).collect();
            percents.join(", ")
        };
        let columns: Vec<_> = row.chunks(DEMANDS.len()).map(column).collect();
        let of_bound = 100.0 * row.iter().map(|it| it.of_bound).fold(0.0, f64::max);
        let Cell { rate, nodes, .. } = cells[0];
        println!("| {rate}/s | {} | {} | {of_bound:.1}% |", nodes.len(), columns.join(" | "));
    }
    Ok(())
}

async fn measure(cell: Cell<'_>, options: &Options) -> Result<Figures, BoxError> {
    let builder =
        || LeakyBucketLayer::builder().rate(cell.rate.into(), SECOND).max_wait(*options.max_wait);
    let name = format!("grid-{}", fastrand::u64(..));
    let node = |fleet: &Fleet| builder().slot_source(fleet.bucket(&name)).build();
    let nodes = cell.nodes.iter().map(node).collect::<Result<Vec<_>, _>>()?;
    let local = builder().build()?;

    // The first second is left out: connections are made, and queues fill.
    let length = (SECOND * options.slots / cell.rate).clamp(2 * SECOND, 300 * SECOND);
    let counted = Instant::now() + SECOND..Instant::now() + SECOND + length;
    let logs: [Arc<Mutex<Vec<Instant>>>; 2] = Default::default();
    poisson(cell.demand * f64::from(cell.rate), nodes.len(), counted.end, |node| {
        for (bucket, log) in [&nodes[node], &local].into_iter().zip(logs.clone()) {
            let mut release = Box::pin(bucket.acquire().into_future().map(move |permit| {
                permit.map(|_| log.lock().expect("nothing panics with it").push(Instant::now()))
            }));
            if (&mut release).now_or_never().is_none() {
                tokio::spawn(release);
            }
        }
    })
    .await;
    sleep(*options.max_wait).await;

    let [fleet, local] = logs.map(|log| log.lock().expect("nothing panics with it").clone());
    let count =
        |times: &[Instant]| times.iter().filter(|time| counted.contains(time)).count() as f64;
    Ok(Figures { of_local: count(&fleet) / count(&local), of_bound: of_bound(&fleet, cell) })
}

fn of_bound(times: &[Instant], cell: Cell<'_>) -> f64 {
    let (rate, slack) = (f64::from(cell.rate), LIFETIME + cell.round_trip.as_secs_f64());
    // Each release is compared with the earlier one from which the fleet is furthest ahead.
    let (mut first, mut fullest) = (0, 0.0);
    for (last, &time) in times.iter().enumerate() {
        let (releases, span) = ((last - first) as f64, (time - times[first]).as_secs_f64());
        if releases <= rate * span {
            first = last;
        } else {
            fullest = f64::max(
                fullest,
                (releases + 1.0) / (rate * (span + slack) + cell.nodes.len() as f64),
            );
        }
    }
    fullest
}
