//! The task that takes leases. It runs only while there is something to ask Redis.

use std::{
    mem,
    sync::{Arc, LazyLock, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    lock,
    schedule::Member,
    terms::{LONGEST, Terms},
    wallet::round_down,
};
use crate::{connection::Script, telemetry};

static LEASE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lease.lua")));

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Clears `is_leasing` if the task is dropped with its runtime, so that another can start.
struct Leasing(Weak<Member>);

impl Drop for Leasing {
    fn drop(&mut self) {
        if let Some(member) = self.0.upgrade() {
            lock(&member.state).is_leasing = false;
        }
    }
}

/// The caller has set `is_leasing`.
pub(super) fn lease_in_background(member: &Arc<Member>) {
    let mut leasing = Leasing(Arc::downgrade(member));
    let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
    runtime.spawn(async move {
        while let Some(member) = leasing.0.upgrade() {
            let Some(order) = member.order() else {
                mem::take(&mut leasing.0);
                return;
            };
            let result = member.lease(order).await;
            let (common, error) = (&member.common, result.as_ref().err().map(String::as_str));
            let was_up = common.is_up.swap(error.is_none(), Relaxed);
            telemetry::bucket_leased(
                &common.settings.name,
                error,
                was_up,
                common.settings.fallback.is_some(),
            );
            lock(&member.state).is_down = error.is_some();
            member.waker.wake_by_ref();
            drop(member);
            if result.is_err() {
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    });
}

struct Order {
    terms: Terms,
    least: Duration,
    wanted: Duration,
    debt: Duration,
    credit: Duration,
    pause: Duration,
}

/// Rounded up, so that Redis never records less than is used.
fn micros(span: Duration) -> i64 {
    span.min(LONGEST).as_nanos().div_ceil(1_000) as i64
}

impl Member {
    /// What to ask for. If nothing, the task is marked as ended, under the same lock.
    fn order(&self) -> Option<Order> {
        let (now, terms) = (self.origin.elapsed(), lock(&self.common.terms).clone());
        let state = &mut *lock(&self.state);
        state.adopt(now, &terms);
        let wish = state.wish(now);
        state.is_leasing = wish.is_some();
        let (least, wanted) = wish?;
        state.has_new_terms = false;
        let (debt, credit) =
            (mem::take(&mut state.wallet.debt), mem::take(&mut state.wallet.credit));
        Some(Order {
            terms,
            least,
            wanted,
            debt,
            credit,
            pause: state.pause_until.take().unwrap_or_default().saturating_sub(now),
        })
    }

    async fn lease(
        &self,
        Order { terms, least, wanted, debt, credit, pause }: Order,
    ) -> Result<(), String> {
        let (asked_at, settings, ours) =
            (self.origin.elapsed(), &self.common.settings, terms.encode_rates());
        let revision = format!("{:020}", terms.revision);
        let args = (
            revision,
            &ours,
            micros(least),
            micros(wanted),
            micros(debt) - micros(credit),
            micros(pause),
        );
        let answer = settings.fleet.connection.run(&LEASE, &self.key, args).await;
        let (verdict, revision, theirs, delay, length): (String, u64, String, u64, u64) = answer?;

        let now = self.origin.elapsed();
        match verdict.as_str() {
            "leased" => {
                // A lease that was cut short is kept to whole requests, so that none runs into debt.
                let length = round_down(Duration::from_micros(length).min(wanted), least);
                // Counting from the answer makes the span late, never early.
                let start = now + Duration::from_micros(delay);
                let wallet = &mut lock(&self.state).wallet;
                wallet.round_trip = (wallet.round_trip * 7 + (now - asked_at)) / 8;
                wallet.add(start..start + length);
                Ok(())
            }
            "newer" => {
                let newer = Terms::decode(revision, &theirs)
                    .ok_or_else(|| format!("can't read the rates at {}", self.key))?;
                let mut current = lock(&self.common.terms);
                if current.revision < revision {
                    telemetry::rates_adopted(&settings.name, revision, &theirs);
                    *current = newer;
                }
                drop(current);
                lock(&self.state).wallet.debt += debt;
                Ok(())
            }
            _ => Err(format!(
                "the fleet has the rates {theirs} and this process {ours}, both as revision {revision}; \
                 give the newer ones a higher revision"
            )),
        }
    }
}
