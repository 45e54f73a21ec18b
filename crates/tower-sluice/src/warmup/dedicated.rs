//! The services of the dedicated side.

use std::{
    collections::HashMap,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use tokio::sync::futures::OwnedNotified;
use tower_service::Service;

use super::{destination::Destination, driver::Warmup, hook::MemberName};
use crate::{BoxError, sync::Mutex};

/// The services that a layer was given. Only their clones are called.
pub(super) enum Originals<D> {
    One(D),
    Pool(HashMap<MemberName, D>),
}

/// One router service's access to the dedicated side.
pub(super) struct Dedicated<D> {
    /// The clone to call. It is made afresh after a failure, and in a pool for each request.
    live: Option<D>,
    originals: Arc<Mutex<Originals<D>>>,
    waiting: Option<Box<Waiting>>,
}

impl<D: Clone> Clone for Dedicated<D> {
    fn clone(&self) -> Self {
        Self { live: self.live.clone(), originals: self.originals.clone(), waiting: None }
    }
}

impl<D: Clone> Dedicated<D> {
    pub(super) fn new(originals: Arc<Mutex<Originals<D>>>) -> Self {
        let live = originals.lock().clone_for(None);
        Self { live, originals, waiting: None }
    }

    /// Waits for the service of a warm `destination`. Resolves to false if it is broken, or stops
    /// being warm.
    #[inline(always)]
    pub(super) fn poll_warm<Req>(
        &mut self,
        cx: &mut Context<'_>,
        destination: &Destination,
    ) -> Poll<bool>
    where
        D: Service<Req, Error: Into<BoxError>>,
    {
        if let Poll::Ready(is_ready) = self.poll_ready(cx, destination) {
            self.waiting = None;
            return Poll::Ready(is_ready);
        }
        loop {
            let waiting = self.waiting.get_or_insert_with(|| Waiting::new(&destination.main));
            let has_cooled = waiting.cooled.as_mut().poll(cx).is_ready();
            // Read after the waker is in place, so that a change can't fall between the two.
            if !destination.main.is_warm() {
                self.stop_waiting();
                return Poll::Ready(false);
            }
            if !has_cooled {
                return Poll::Pending;
            }
            self.waiting = None;
        }
    }

    #[inline]
    pub(super) fn stop_waiting(&mut self) {
        if self.waiting.take().is_some() {
            self.leave_queues();
        }
    }

    /// Whether the service of `destination` can be called at once. It is asked only for a request
    /// that it is to get, so that it reserves nothing for others.
    #[inline(always)]
    pub(super) fn is_ready_now<Req>(&mut self, destination: &Destination) -> bool
    where
        D: Service<Req, Error: Into<BoxError>>,
    {
        let readiness = self.poll_ready(&mut Context::from_waker(Waker::noop()), destination);
        if readiness != Poll::Ready(true) {
            match destination.context.membership {
                Some(_) => self.live = None,
                None => self.leave_queues(),
            }
        }
        readiness == Poll::Ready(true)
    }

    /// Calls the service that was just found ready.
    #[inline(always)]
    pub(super) fn call<Req>(&mut self, request: Req, is_member: bool) -> D::Future
    where
        D: Service<Req>,
    {
        let future = self.live.as_mut().expect("it was found ready").call(request);
        if is_member {
            self.live = None;
        }
        future
    }

    #[inline(always)]
    fn poll_ready<Req>(&mut self, cx: &mut Context<'_>, destination: &Destination) -> Poll<bool>
    where
        D: Service<Req, Error: Into<BoxError>>,
    {
        if destination.is_broken() {
            return Poll::Ready(false);
        }
        let member = destination.context.membership.as_ref().map(|it| &it.name);
        if member.is_some() || self.live.is_none() {
            self.live = self.originals.lock().clone_for(member);
        }
        let Some(live) = &mut self.live else { return Poll::Ready(false) };
        match ready!(live.poll_ready(cx)) {
            Ok(()) => destination.note_ready(),
            Err(error) => {
                self.live = None;
                destination.note_broken(&error.into());
            }
        }
        Poll::Ready(self.live.is_some())
    }

    /// A service that nobody will poll again must not keep its place in any queue. A clone has none.
    fn leave_queues(&mut self) {
        self.live = self.live.clone();
    }
}

impl<D: Clone> Originals<D> {
    fn clone_for(&self, member: Option<&MemberName>) -> Option<D> {
        match self {
            Self::One(service) => Some(service.clone()),
            Self::Pool(services) => services.get(member?).cloned(),
        }
    }
}

/// A caller in `poll_ready`. While there is one, the warm-up looks for a pause in a fleet's store.
struct Waiting {
    warmup: Arc<Warmup>,
    cooled: Pin<Box<OwnedNotified>>,
}

impl Waiting {
    fn new(warmup: &Arc<Warmup>) -> Box<Self> {
        warmup.with(|state, _| state.lease.as_mut().map(|lease| lease.waiting_callers += 1));
        let cooled = Box::pin(warmup.context.no_longer_warm.clone().notified_owned());
        Box::new(Self { warmup: warmup.clone(), cooled })
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.warmup.with(|state, _| state.lease.as_mut().map(|lease| lease.waiting_callers -= 1));
    }
}
