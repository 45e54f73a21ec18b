//! Freeing what a request holds when a user's code panics, even if its future is kept alive.

use std::{
    future::Future,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

/// Runs `run`, and empties `held` if that panics.
#[inline(always)]
pub(crate) fn drop_on_panic<T, R>(
    held: &mut Option<T>,
    run: impl FnOnce(&mut Option<T>) -> R,
) -> R {
    struct Guard<'a, T>(&'a mut Option<T>);

    impl<T> Drop for Guard<'_, T> {
        fn drop(&mut self) {
            *self.0 = None;
        }
    }

    let guard = Guard(held);
    let result = run(guard.0);
    mem::forget(guard);
    result
}

/// Polls `future`, and gives up `held` with its output.
#[inline(always)]
pub(crate) fn poll_holding<F: Future, T>(
    future: Pin<&mut F>,
    held: &mut Option<T>,
    cx: &mut Context<'_>,
) -> Poll<(F::Output, T)> {
    let output = ready!(drop_on_panic(held, |_| future.poll(cx)));
    Poll::Ready((output, held.take().expect("polled after completion")))
}
