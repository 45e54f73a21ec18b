//! What the requests of one stack share: a route, and the count of those who wait.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::admission::{Route, Terms};

#[derive(Clone, Debug)]
pub(crate) struct Backlog {
    route: Route,
    count: Arc<AtomicUsize>,
}

impl Backlog {
    pub(super) fn new() -> Self {
        Self { route: Route::unique(), count: Arc::default() }
    }

    /// The terms of a request to this stack, from those that it would have `alone`.
    pub(super) fn terms(&self, alone: Terms, inner_route: Route) -> Terms {
        Terms { stack_route: self.route, inner_route, ..alone }
    }

    pub(super) fn join(&self, terms: Terms) -> InBacklog {
        self.count.fetch_add(1, Relaxed);
        InBacklog { terms, count: self.count.clone() }
    }
}

/// Counts a request as waiting until it is dropped.
pub(super) struct InBacklog {
    terms: Terms,
    count: Arc<AtomicUsize>,
}

impl InBacklog {
    pub(super) fn terms(&self) -> Terms {
        Terms { backlog: self.count.load(Relaxed).saturating_sub(1), ..self.terms }
    }
}

impl Drop for InBacklog {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Relaxed);
    }
}
