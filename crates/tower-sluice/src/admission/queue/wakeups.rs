//! Wakers that must not be touched until the limiter's lock is released.

use std::task::Waker;

/// Dropping this wakes them.
#[derive(Debug, Default)]
pub(in crate::admission) struct Wakeups {
    first: Option<Waker>,
    rest: Vec<Waker>,
    discarded: Option<Waker>,
}

impl Wakeups {
    #[inline]
    pub(super) fn push(&mut self, waker: Option<Waker>) {
        match self.first {
            None => self.first = waker,
            Some(_) => self.rest.extend(waker),
        }
    }

    /// Dropping a waker can drop a task, and with it a waiter that needs the lock.
    #[inline]
    pub(super) fn discard(&mut self, waker: Option<Waker>) {
        match self.discarded {
            None => self.discarded = waker,
            // A wake-up for nothing does no harm.
            Some(_) => self.push(waker),
        }
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        if let Some(first) = self.first.take() {
            first.wake();
            self.rest.drain(..).for_each(Waker::wake);
        }
    }
}
