//! What one tower service keeps beside its layer's shared state.

use std::{mem, sync::Arc, time::Duration};

use super::{keys::Limiters, queue::Reservation, rules::Route, settings::Limit, waiter::Waiter};

/// What a service has got from `poll_ready` since its last call.
#[repr(u8)] // A tag of its own is cheaper to test than one packed into the `Duration`.
pub(super) enum Readiness<L: Limit> {
    Idle,
    /// Back-pressure: in the queue.
    Waiting(Waiter<L>),
    /// Back-pressure: has a turn.
    Reserved {
        reservation: Reservation,
        waited: Duration,
    },
    /// Queue mode: the inner service was polled, and may be holding capacity.
    InnerReady,
    /// The same, but it was not ready.
    InnerPending,
}

pub(crate) struct ServiceState<L: Limit> {
    pub(crate) limiters: Arc<Limiters<L>>,
    pub(super) readiness: Readiness<L>,
    /// The same for all clones of one service, and so for all that have the same inner service.
    pub(super) route: Route,
}

impl<L: Limit> ServiceState<L> {
    pub(crate) fn new(limiters: Arc<Limiters<L>>) -> Self {
        Self { limiters, readiness: Readiness::Idle, route: Route::unique() }
    }

    /// Gives up any turn, or place in the queue.
    pub(super) fn give_up(&mut self) {
        let readiness = mem::replace(&mut self.readiness, Readiness::Idle);
        if let Readiness::Reserved { reservation, .. } = readiness {
            self.limiters.main().lock().queue.release(reservation);
        }
    }
}

/// A clone has no turn and no place in the queue.
impl<L: Limit> Clone for ServiceState<L> {
    fn clone(&self) -> Self {
        Self { limiters: self.limiters.clone(), readiness: Readiness::Idle, route: self.route }
    }
}

impl<L: Limit> Drop for ServiceState<L> {
    fn drop(&mut self) {
        self.give_up();
    }
}
