//! The classic warm-up controller's reference case, with no guard, beside the real layer.
//!
//! The cap is 350. Every millisecond there is one toss for a batch of 0 to 9 messages, and the
//! probability is set every 50 ms, for 20 ticks.

use std::{
    future::ready,
    sync::Arc,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Result, anyhow};
use fastrand::Rng;
use serde::Serialize;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_sluice::{
    WarmupRoutingLayer,
    warmup::{Controller, Gains, Pid, Plan, Stage},
};

use crate::{engine, table::table};

const CAP: u64 = 350;
const TICK: Duration = Duration::from_millis(50);
const TICKS: u32 = 20;
const SEEDS: u64 = 1_000;

#[derive(Debug, Serialize)]
pub struct Row {
    controller: &'static str,
    median: u64,
    highest: u64,
    median_at_ten_times_the_traffic: u64,
}

pub fn run() -> Result<Vec<Row>> {
    let on_off = |seed, scale| Ok(unguarded(seed, scale, |error| f64::from(error > 0.0)));
    let pid = |seed, scale| {
        let mut pid = Pid::new(Gains::CLASSIC);
        Ok(unguarded(seed, scale, |error| pid.update(error, TICK) / 100.0))
    };
    let layer =
        |controller: Controller| move |seed, scale| layered(controller.clone(), seed, scale);
    Ok(vec![
        row("on/off switch, no guard", on_off)?,
        row("classic PID, no guard", pid)?,
        row("the layer, classic", layer(Controller::classic(Gains::CLASSIC, TICK)))?,
        row("the layer, paced (default)", layer(Controller::default()))?,
    ])
}

fn row(controller: &'static str, sent: impl Fn(u64, u64) -> Result<u64>) -> Result<Row> {
    let sorted = |scale| {
        let mut totals = (0..SEEDS).map(|seed| sent(seed, scale)).collect::<Result<Vec<_>>>()?;
        totals.sort_unstable();
        anyhow::Ok((totals[totals.len() / 2], totals[totals.len() - 1]))
    };
    let (median, highest) = sorted(1)?;
    Ok(Row { controller, median, highest, median_at_ten_times_the_traffic: sorted(10)?.0 })
}

fn unguarded(seed: u64, tosses_per_ms: u64, mut probability: impl FnMut(f64) -> f64) -> u64 {
    let (mut rng, mut sent) = (Rng::with_seed(seed), 0);
    for _ in 0..TICKS {
        let probability = probability(CAP as f64 - sent as f64);
        for _ in 0..TICK.as_millis() as u64 * tosses_per_ms {
            sent += rng.u64(0..10) * u64::from(rng.f64() < probability);
        }
    }
    sent
}

fn layered(controller: Controller, seed: u64, tosses_per_ms: u64) -> Result<u64> {
    let (mut rng, sent) = (Rng::with_seed(seed), Arc::new(AtomicU64::new(0)));
    let dedicated =
        service_fn(|batch: u64| ready(Ok::<_, BoxError>(sent.fetch_add(batch, Relaxed))));
    engine::run(async {
        let plan = Plan::new([Stage::per(CAP, TICK * TICKS)])?;
        let builder =
            WarmupRoutingLayer::builder().plan(plan).controller(controller).seed(rng.u64(..));
        let layer = builder.cost(|batch: &u64| *batch).dedicated(dedicated).build()?;
        let client = layer.layer(service_fn(|_| ready(Ok::<_, BoxError>(0))));
        for _ in 0..(TICK * TICKS).as_millis() {
            for _ in 0..tosses_per_ms {
                client.clone().oneshot(rng.u64(0..10)).await.map_err(|error| anyhow!(error))?;
            }
            engine::sleep(Duration::from_millis(1)).await;
        }
        Ok(sent.load(Relaxed))
    })?
}

pub fn to_text(rows: &[Row]) -> String {
    let cells = |row: &Row| {
        let figures =
            [row.median, row.highest, row.median_at_ten_times_the_traffic].map(|it| it.to_string());
        [row.controller.into()].into_iter().chain(figures).collect()
    };
    table(&["cap 350", "median sent", "highest", "median at 10x traffic"], rows.iter().map(cells))
}
