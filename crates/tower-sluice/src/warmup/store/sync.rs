//! When exchanges with the store run, and what their results mean for the layer.

use std::{
    mem,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{Link, StoreError, exchange::Exchange};
use crate::warmup::{state::State, track::Track};

/// While an exchange is under way, what it will settle still looks due.
const MIN_WATCH_INTERVAL: Duration = Duration::from_millis(100);

pub(in crate::warmup) fn sync_in_background(track: Arc<Track>) {
    /// Lets another task start, even if this one is dropped with its runtime.
    struct Running(Arc<Track>);

    impl Drop for Running {
        fn drop(&mut self) {
            self.0.access_quietly(|state| link(state).in_background = false);
        }
    }

    let running = Running(track);
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(async move {
            let track = running.0.clone();
            // An error is logged, and shows in the snapshot.
            let _ = exchange(&track, false).await;
            drop(running);
            watch_loose_ends(track).await;
        });
    }
}

/// Keeps exchanges coming, with no traffic to prompt them, for as long as any is due.
async fn watch_loose_ends(track: Arc<Track>) {
    struct Watching(Weak<Track>);

    impl Drop for Watching {
        fn drop(&mut self) {
            if let Some(track) = self.0.upgrade() {
                track.access_quietly(|state| link(state).is_watched = false);
            }
        }
    }

    if track.access(|state| mem::replace(&mut link(state).is_watched, true)) {
        return;
    }
    let (clock, watching) = (track.context.clock, Watching(Arc::downgrade(&track)));
    drop(track);
    let loose_end = |state: &mut State| Some(link(state).loose_end()?.saturating_sub(state.origin));
    while let Some(due) = watching.0.upgrade().and_then(|track| track.access_quietly(loose_end)) {
        tokio::time::sleep_until(clock.instant_of(due.max(clock.now() + MIN_WATCH_INTERVAL))).await;
        watching.0.upgrade().inspect(|track| track.update(|_| ()));
    }
}

/// An exchange that the user waits for.
pub(in crate::warmup) async fn sync(track: Arc<Track>) -> Result<(), StoreError> {
    if track.context.store_is_multi_process.is_none() {
        return Ok(());
    }
    let result = exchange(&track, true).await;
    tokio::spawn(watch_loose_ends(track));
    result
}

pub(super) fn link(state: &mut State) -> &mut Link {
    state.link.as_mut().expect("only tracks with a store have exchanges")
}

async fn exchange(track: &Arc<Track>, is_explicit: bool) -> Result<(), StoreError> {
    let context = &track.context;
    let turn = track.access_quietly(|state| link(state).turn.clone());
    let _turn = turn.lock().await;
    let Some(mut exchange) = Exchange::begin(track, is_explicit) else { return Ok(()) };
    let Some(store) = context.store.lock().clone() else { return Ok(()) };

    let result = exchange.run(&*store).await;
    let was_failing = context.store_is_failing.swap(result.is_err(), Relaxed);
    match &result {
        Err(error) => context.telemetry.store_failed(error, !was_failing),
        Ok(()) if was_failing => context.telemetry.store_recovered(),
        Ok(()) => {}
    }
    track.access_quietly(|state| link(state).error = result.clone().err());
    result
}
