//! Passing a stack with no tower service behind it.

use std::{
    future::poll_fn,
    task::{Context, Poll},
};

use super::{
    backlog::{Backlog, InBacklog},
    member::{Reader, Reading, chain},
};
use crate::{
    Rejected,
    admission::{Destination, Failure, InnerFailed, Route},
};

/// Waits until `limits` admit `request`. A single layer has no `backlog` but its own queue.
pub(crate) fn admit<L: Reader<Req>, Req>(
    limits: &L,
    backlog: Option<&Backlog>,
    request: &Req,
) -> impl Future<Output = Result<L::Entries, Rejected>> + use<L, Req> {
    let mut reading = Reading::start();
    let mut entries = limits.read(request, &mut reading);
    let terms = backlog.map_or(reading.terms(), |it| it.terms(reading.terms(), Route::DIRECT));
    let is_admitted = chain(&mut entries).try_admit(reading.now, terms);
    let place = backlog.filter(|_| !is_admitted).map(|it| it.join(terms));
    async move {
        if is_admitted {
            return Ok(entries);
        }
        let admitted = poll_fn(|cx| {
            let terms = place.as_ref().map_or(terms, InBacklog::terms);
            chain(&mut entries).poll_admit(cx, terms, &mut AlwaysReady)
        });
        match admitted.await {
            Ok(()) => chain(&mut entries).leave(),
            Err(Failure::Rejected(rejected)) => return Err(rejected),
            Err(Failure::Inner(InnerFailed)) => unreachable!("there is no inner service"),
        }
        Ok(entries)
    }
}

struct AlwaysReady;

impl Destination for AlwaysReady {
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), InnerFailed>> {
        Poll::Ready(Ok(()))
    }

    fn release(&mut self) {}
}
