//! The tower adapter for back-pressure mode: `poll_ready` reserves a turn, and `call` uses it.

use std::{
    sync::{Arc, LazyLock},
    task::{Context, Poll, Wake, Waker, ready},
    time::Duration,
};

use tower_service::Service;

use super::{
    rules::Request,
    service::{Readiness, ServiceState},
    settings::Limit,
    waiter::{Failure, Pass, Waiter},
};

/// A poll with this waker asks the limiters beneath to give up their reservations.
static UNRESERVE: LazyLock<Waker> = LazyLock::new(|| {
    struct Unreserve;

    impl Wake for Unreserve {
        fn wake(self: Arc<Self>) {}
    }
    Arc::new(Unreserve).into()
});

/// Tells a service that is ready that it will not be called after all.
///
/// tower has no method for that, and dropping the service needs it to be `Clone`. But a ready
/// service may be polled again, and other layers pass the waker down to ours.
#[inline]
pub(crate) fn unreserve<S: Service<Req>, Req>(service: &mut S) -> Result<(), S::Error> {
    match service.poll_ready(&mut Context::from_waker(&UNRESERVE)) {
        Poll::Ready(result) => result,
        Poll::Pending => Ok(()),
    }
}

impl<L: Limit> ServiceState<L> {
    /// `poll_ready` in back-pressure mode.
    #[inline(always)]
    pub(crate) fn poll_reserve<S: Service<Req>, Req>(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut S,
    ) -> Poll<Result<(), S::Error>> {
        if let Readiness::Idle = self.readiness
            && let Some(reservation) = self.limiters.main().try_reserve()
        {
            self.readiness = Readiness::Reserved { reservation, waited: Duration::ZERO };
            return self.poll_inner(cx, inner);
        }
        self.poll_in_queue(cx, inner)
    }

    /// `call` in back-pressure mode.
    #[inline(always)]
    pub(crate) fn redeem<P: Pass<Limit = L>>(&mut self) -> P {
        let (reservation, waited) = match self.readiness {
            Readiness::Reserved { reservation, waited } => (Some(reservation), waited),
            _ => (None, Duration::ZERO),
        };
        self.readiness = Readiness::Idle;
        let limiter = self.limiters.main();
        limiter.telemetry.released(waited);
        let receipt = limiter.redeem(reservation);
        P::new(self.limiters.main_ref(), receipt, crate::Cost::ONE)
    }

    /// With a reservation in hand.
    #[inline(always)]
    fn poll_inner<S: Service<Req>, Req>(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut S,
    ) -> Poll<Result<(), S::Error>> {
        match inner.poll_ready(cx) {
            Poll::Ready(result) => Poll::Ready(result.inspect_err(|_| self.give_up())),
            // A reservation would lapse while we wait. A waiter keeps its turn.
            Poll::Pending => self.join_and_poll(cx, inner),
        }
    }

    #[inline(never)]
    fn poll_in_queue<S: Service<Req>, Req>(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut S,
    ) -> Poll<Result<(), S::Error>> {
        match &mut self.readiness {
            Readiness::Reserved { .. } if cx.waker().will_wake(&UNRESERVE) => {
                self.give_up();
                ready!(inner.poll_ready(cx))?;
                Poll::Pending
            }
            // One that is no longer fresh could lapse before the call, so it is given up.
            &mut Readiness::Reserved { reservation, .. }
                if self.limiters.main().lock().queue.is_fresh(reservation) =>
            {
                self.poll_inner(cx, inner)
            }
            Readiness::Waiting(waiter) => {
                let poll_route =
                    |cx: &mut Context<'_>| inner.poll_ready(cx).map_err(Failure::Inner);
                let result = ready!(waiter.poll_reserve(cx, poll_route));
                let is_inner_ready = waiter.has_asked_route;
                self.readiness = Readiness::Idle;
                match result {
                    Ok((reservation, waited)) => {
                        self.readiness = Readiness::Reserved { reservation, waited };
                        if is_inner_ready {
                            Poll::Ready(Ok(()))
                        } else {
                            self.poll_inner(cx, inner)
                        }
                    }
                    Err(Failure::Inner(error)) => Poll::Ready(Err(error)),
                    Err(Failure::Rejected(_)) => unreachable!("back-pressure refuses nobody"),
                }
            }
            _ => self.join_and_poll(cx, inner),
        }
    }

    #[inline(never)]
    fn join_and_poll<S: Service<Req>, Req>(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut S,
    ) -> Poll<Result<(), S::Error>> {
        let mut waiter = Waiter::new(self.limiters.main_ref());
        waiter.has_asked_route = matches!(self.readiness, Readiness::Reserved { .. });
        self.give_up();
        waiter.join(Request::plain(self.route)).expect("back-pressure refuses nobody");
        self.readiness = Readiness::Waiting(waiter);
        self.poll_in_queue(cx, inner)
    }
}
