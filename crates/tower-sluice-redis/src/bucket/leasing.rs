//! The task that takes leases. It runs only while there is something to ask Redis.

use std::{
    mem,
    sync::{Arc, LazyLock, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    Common, lock,
    schedule::{Member, ONE},
    terms::{LONGEST, Terms},
    wallet::round_down,
};
use crate::{connection::Script, telemetry};

static LEASE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lease.lua")));

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Lets another task start if this one is dropped with its runtime.
struct Leasing {
    member: Weak<Member>,
    /// Set while this task is the one that keeps trying a Redis that is down.
    probing_for: Option<Arc<Common>>,
}

impl Leasing {
    fn set_probing(&mut self, common: &Arc<Common>, is_down: bool) {
        if !is_down {
            self.stop_probing();
        } else if !common.has_prober.swap(true, Relaxed) {
            self.probing_for = Some(common.clone());
        }
    }

    fn stop_probing(&mut self) {
        if let Some(common) = self.probing_for.take() {
            common.has_prober.store(false, Relaxed);
        }
    }
}

impl Drop for Leasing {
    fn drop(&mut self) {
        self.stop_probing();
        if let Some(member) = self.member.upgrade() {
            lock(&member.state).is_leasing = false;
        }
    }
}

/// The caller has set `is_leasing`.
pub(super) fn lease_in_background(member: &Arc<Member>) {
    let mut leasing = Leasing { member: Arc::downgrade(member), probing_for: None };
    let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
    runtime.spawn(async move {
        while let Some(member) = leasing.member.upgrade() {
            let (common, is_down) = (&member.common, lock(&member.state).is_down);
            leasing.set_probing(common, is_down);
            let Some(order) = member.order(leasing.probing_for.is_some()) else {
                mem::take(&mut leasing.member);
                return;
            };
            let result = member.lease(order).await;
            let error = result.as_ref().err().map(String::as_str);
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
    pause_until: Option<Duration>,
}

/// Rounded up, so that Redis never records less than is used.
fn micros(span: Duration) -> i64 {
    span.min(LONGEST).as_nanos().div_ceil(1_000) as i64
}

impl Member {
    /// What to ask for. If nothing, the task is marked as ended, under the same lock.
    fn order(&self, is_probing: bool) -> Option<Order> {
        let (now, terms) = (self.origin.elapsed(), lock(&self.common.terms).clone());
        let state = &mut *lock(&self.state);
        state.adopt(now, &terms);
        let wish = state.wish(now).or(is_probing.then(Default::default));
        state.is_leasing = wish.is_some();
        let (least, wanted) = wish?;
        state.has_new_terms = false;
        let (debt, credit) =
            (mem::take(&mut state.wallet.debt), mem::take(&mut state.wallet.credit));
        Some(Order { terms, least, wanted, debt, credit, pause_until: state.pause_until.take() })
    }

    async fn lease(&self, order: Order) -> Result<(), String> {
        let Order { ref terms, least, wanted, debt, credit, pause_until } = order;
        let (asked_at, ours) = (self.origin.elapsed(), terms.encode_rates());
        let pause = pause_until.unwrap_or_default().saturating_sub(asked_at);
        let spans = [terms.span_of(ONE), least, wanted].map(micros);
        let args = (
            format!("{:020}", terms.revision),
            &ours,
            &spans[..],
            micros(debt) - micros(credit),
            micros(pause),
        );
        let answer: Result<(String, u64, String, u64, u64), _> =
            self.common.settings.fleet.connection.run(&LEASE, &self.key, args).await;

        let now = self.origin.elapsed();
        if let Ok((verdict, .., delay, length)) = &answer
            && verdict == "leased"
        {
            if *lock(&self.common.terms) == *terms {
                self.common.is_unannounced.store(false, Relaxed);
            }
            // A lease that was cut short is kept to whole requests, so that none runs into debt.
            let length = round_down(Duration::from_micros(*length).min(wanted), least);
            // Counting from the answer makes the span late, never early.
            let start = now + Duration::from_micros(*delay);
            let state = &mut *lock(&self.state);
            state.wallet.round_trip = (state.wallet.round_trip * 7 + (now - asked_at)) / 8;
            if state.terms.rates == terms.rates {
                state.wallet.add(start..start + length);
            }
            return Ok(());
        }

        // What holds the fleet back is told again. A credit is dropped, as it may have counted.
        {
            let state = &mut *lock(&self.state);
            state.wallet.debt = (state.wallet.debt + debt).min(LONGEST);
            state.pause_until = state.pause_until.max(pause_until).filter(|&until| until > now);
        }
        let (_, revision, theirs, ..) = answer?;
        self.reconcile(terms, revision, &theirs)
    }

    /// Redis has `theirs` as `revision`, which is not below that of the terms that were `asked`.
    fn reconcile(&self, asked: &Terms, revision: u64, theirs: &str) -> Result<(), String> {
        let stored = Terms::decode(revision, theirs)
            .ok_or_else(|| format!("can't read the rates at {}", self.key))?;
        let mut current = lock(&self.common.terms);
        if *current != *asked {
            // Another key, or the handle, has moved them on since.
        } else if self.common.is_unannounced.load(Relaxed) && revision < u64::MAX {
            // This process was behind when its handle was used, and that change is the newest.
            current.revision = revision + 1;
        } else if current.revision < revision {
            telemetry::rates_adopted(&self.common.settings.name, revision, theirs);
            *current = stored;
        } else {
            return Err(format!(
                "the fleet has the rates {theirs} and this process {}, both as revision {revision}; \
                 give the newer ones a higher revision",
                asked.encode_rates()
            ));
        }
        drop(current);
        lock(&self.state).has_new_terms = true;
        Ok(())
    }
}
