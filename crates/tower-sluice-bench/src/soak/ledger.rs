//! Sending one request, and checking how it ended.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed, time::Duration};

use fastrand::Rng;
use http_body_util::BodyExt;
use tokio::time::timeout;
use tower::{BoxError, ServiceExt};
use tower_sluice::Rejected;

use super::stack::{Job, Service};

/// Far beyond every wait and timeout of the stack together.
const STUCK: Duration = Duration::from_secs(30);
const BODY_PATIENCE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Served,
    ErrorStatus,
    BrokenBody,
    Failed,
    Rejected,
    Cancelled,
    Panicked,
}

#[derive(Debug, Default)]
pub struct Ledger {
    pub started: u64,
    pub sent: u64,
    pub ends: BTreeMap<End, u64>,
}

impl Ledger {
    pub fn merge(&mut self, other: Self) {
        self.started += other.started;
        self.sent += other.sent;
        other.ends.into_iter().for_each(|(end, count)| *self.ends.entry(end).or_default() += count);
    }

    pub fn count(&self, end: End) -> u64 {
        self.ends.get(&end).copied().unwrap_or(0)
    }

    pub async fn send_one(&mut self, service: &Service, rng: &mut Rng) -> Result<(), BoxError> {
        // Some tenants stay, and the others come and go.
        let tenant = if rng.u8(..10) == 0 { rng.u32(..) } else { rng.u32(..4) };
        let job = Job { tenant, panics: rng.u32(..500) == 0, ..Job::default() };
        let gives_up = (rng.u8(..20) == 0).then(|| Duration::from_micros(rng.u64(..20_000)));

        self.started += 1;
        let call = timeout(gives_up.unwrap_or(STUCK), call(service.clone(), job.clone()));
        let end = match tokio::spawn(call).await {
            Ok(Ok(end)) => end,
            Ok(Err(_)) if gives_up.is_some() => End::Cancelled,
            Ok(Err(_)) => return Err("a request never ended".into()),
            Err(_) if job.panics => End::Panicked,
            Err(error) => return Err(error.into()),
        };
        let sends = job.sends.load(Relaxed);
        match (end, sends) {
            (End::Rejected | End::Cancelled, 0) => {}
            (_, 1) if end != End::Rejected => self.sent += 1,
            _ => {
                return Err(
                    format!("a request was sent {sends} times, and ended as {end:?}").into()
                );
            }
        }
        *self.ends.entry(end).or_default() += 1;
        if end == End::Rejected {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}

async fn call(service: Service, job: Job) -> End {
    match service.oneshot(job).await {
        Err(error) if Rejected::find(&*error).is_some() => End::Rejected,
        Err(_) => End::Failed,
        Ok(response) if !response.status().is_success() => End::ErrorStatus,
        Ok(response) => match timeout(BODY_PATIENCE, response.into_body().collect()).await {
            Ok(Ok(_)) => End::Served,
            _ => End::BrokenBody,
        },
    }
}
