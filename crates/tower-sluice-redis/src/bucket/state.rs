//! One key's part of the fleet's bucket in this process, as a state machine that is handed the time.

use std::{mem, time::Duration};

use tower_sluice::leaky_bucket::{
    Rate,
    source::{Demand, NextSlot, Pacer, Schedule},
};

use super::{
    terms::{LONGEST, Terms},
    waiters::{Need, Waiters},
    wallet::{LIFETIME, Span, Wallet, round_down},
};

const ONE: Demand = Demand::new(1, 1);

/// What Redis said of the timeline is trusted this long, since a refund can shorten that.
const TRUST: Duration = Duration::from_secs(1);

/// A slot for a caller who didn't wait is worth having if it comes within this long.
const SLOT_FOR_NEXT_CALLER: Duration = Duration::from_secs(1);

/// The bounds on the time between two calls to Redis while the timeline is full.
const MIN_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_millis(250);

pub(super) struct State {
    pub(super) terms: Terms,
    /// The key has rates of its own, which processes don't have to agree on.
    pub(super) has_own_rates: bool,
    /// The fleet has yet to be told of a change of rates.
    pub(super) has_new_terms: bool,
    pub(super) is_down: bool,
    /// In units. Each process applies its own to the one timeline.
    burst: u64,
    wallet: Wallet,
    waiters: Waiters,
    /// A caller has left without a slot, and the next may not wait either.
    has_missed: bool,
    /// A pause that the fleet has yet to be told of ends then.
    pause_until: Option<Duration>,
    /// When the timeline is free, and until when that is trusted. Known after a lease was cut short.
    full_until: Option<(Duration, Duration)>,
    /// Redis is asked for no slots before this.
    quiet_until: Duration,
    /// Keeps this process evenly spaced when it uses slots late.
    pacer: Pacer,
    fallback: Option<Pacer>,
}

/// What to ask of Redis.
#[derive(Clone, Debug)]
pub(super) struct Order {
    pub(super) terms: Terms,
    pub(super) has_own_rates: bool,
    pub(super) has_new_terms: bool,
    pub(super) slot: Duration,
    /// How far behind the present the timeline may be.
    pub(super) burst: Duration,
    pub(super) debt: Duration,
    pub(super) credit: Duration,
    pub(super) pause_until: Option<Duration>,
    /// One request; what this process would like; and what its waiters need.
    pub(super) least: Duration,
    pub(super) wanted: Duration,
    pub(super) needed: Duration,
    /// The longest backlogs at Redis that the first and the last of them can wait out.
    pub(super) patience: [Duration; 2],
}

pub(super) enum Next {
    Call(Order),
    Wait(Duration),
    Stop,
}

impl State {
    pub(super) fn new(rates: &[Rate], pacer: Pacer, fallback: Option<Pacer>) -> Self {
        Self {
            terms: Terms::new(0, rates),
            has_own_rates: false,
            has_new_terms: false,
            is_down: false,
            burst: burst_of(rates),
            wallet: Wallet::default(),
            waiters: Waiters::default(),
            has_missed: false,
            pause_until: None,
            full_until: None,
            quiet_until: Duration::ZERO,
            pacer,
            fallback,
        }
    }

    /// Takes the fleet's rates.
    pub(super) fn adopt(&mut self, now: Duration, terms: &Terms) {
        if self.terms.rates != terms.rates {
            self.forget_timeline();
            self.terms.rates.clone_from(&terms.rates);
            self.set_pacer(now);
        }
        self.terms.revision = terms.revision;
    }

    /// Takes rates from this process's handle. `terms` are made of them.
    pub(super) fn set_rates(&mut self, now: Duration, rates: &[Rate], terms: &Terms) {
        self.burst = burst_of(rates);
        self.adopt(now, terms);
        self.set_pacer(now);
        self.has_new_terms = true;
    }

    pub(super) fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot {
        self.expire(now);
        let in_hand = self.wallet.slot_after(self.terms.span_of(ahead));
        let allowed = match (in_hand, &mut self.fallback) {
            (Some(time), _) if time <= now => NextSlot::Now,
            (Some(time), _) => NextSlot::At(time),
            // So a request that can't be served in time is refused at once, as by a local bucket.
            (None, _) if !self.is_down => {
                self.full_until.map_or(NextSlot::Unknown, |it| NextSlot::At(it.0))
            }
            (None, Some(fallback)) => fallback.next_slot(now, ahead),
            (None, None) => return NextSlot::Unavailable,
        };
        match (allowed, self.pacer.next_slot(now, ahead)) {
            (NextSlot::At(first), NextSlot::At(second)) => NextSlot::At(first.max(second)),
            (allowed, NextSlot::Now) => allowed,
            (_, spaced) => spaced,
        }
    }

    pub(super) fn charge(&mut self, now: Duration, cost: u64) {
        self.waiters.note_served();
        self.pacer.charge(now, cost);
        let is_empty = self.wallet.slot_after(Duration::ZERO).is_none();
        if let Some(fallback) = self.fallback.as_mut().filter(|_| self.is_down && is_empty) {
            return fallback.charge(now, cost);
        }
        // A fresh slot right behind a spare one could take the fleet past its bound.
        if self.wallet.has_spare() {
            self.quiet_until =
                now + self.terms.span_of(ONE).saturating_sub(LIFETIME + self.burst_span());
        }
        self.wallet.spend(now, self.terms.span_of(Demand::new(1, cost)));
    }

    pub(super) fn settle(&mut self, now: Duration, estimated: u64, actual: u64) {
        self.pacer.settle(now, estimated, actual);
        if let Some(fallback) = self.fallback.as_mut().filter(|_| self.is_down) {
            return fallback.settle(now, estimated, actual);
        }
        let [charged, due] =
            [estimated, actual].map(|cost| self.terms.span_of(Demand::new(1, cost)));
        self.wallet.spend(now, due.saturating_sub(charged));
        self.wallet.credit = (self.wallet.credit + charged.saturating_sub(due)).min(LONGEST);
        if due < charged {
            (self.full_until, self.quiet_until) = Default::default();
        }
    }

    /// What this process has leased lies behind the debt, so it leases again.
    pub(super) fn clear_debt(&mut self, now: Duration, most_owed: u64) {
        self.pacer.clear_debt(now, most_owed);
        self.fallback.iter_mut().for_each(|fallback| fallback.clear_debt(now, most_owed));
        self.forget_timeline();
        self.wallet.debt = Duration::ZERO;
        self.wallet.credit = self.terms.span_of(Demand::new(1, most_owed));
    }

    pub(super) fn pause(&mut self, until: Duration) {
        self.pacer.pause(until);
        self.pause_until = self.pause_until.max(Some(until));
    }

    /// Leases that are dropped only go unused.
    pub(super) fn is_idle(&mut self, now: Duration) -> bool {
        self.wallet.debt <= self.wallet.credit
            && self.pacer.is_idle(now)
            && self.fallback.as_mut().is_none_or(|it| it.is_idle(now))
    }

    pub(super) fn promise(&mut self, now: Duration) {
        self.waiters.note_served();
        self.pacer.promise(now);
    }

    pub(super) fn expect(&mut self, now: Duration, until: Duration) {
        if until > now { self.waiters.join(until) } else { self.note_miss(now) }
    }

    pub(super) fn observe(&mut self, now: Duration, waiting: Demand) {
        if self.waiters.observe(now, waiting) {
            self.note_miss(now);
        }
    }

    /// Whether there may be a reason to call Redis. It is cheap, as each request asks.
    pub(super) fn has_work(&mut self, now: Duration) -> bool {
        self.has_news() || !self.shortfall(now).is_zero()
    }

    /// What the leasing task should do. A probe calls Redis even with nothing to ask.
    pub(super) fn next(&mut self, now: Duration, is_probe: bool) -> Next {
        let (least, shortfall) = (self.request_span(), self.shortfall(now));
        let round_trip = self.wallet.round_trip;
        let free_at = self.full_until.map_or(now, |(free_at, _)| free_at);
        let slot = |ahead: u64| self.wallet.slot_after(least.saturating_mul(ahead as u32));
        let need = self.waiters.need(slot, free_at.max(now + round_trip)).or_else(|| {
            // Who has gone is a guess, so a waiter who seems past hope may have all the time there is.
            let leaves_at = if self.waiters.is_unsure(now) && slot(0).is_none() {
                Duration::MAX
            } else {
                Some(now + SLOT_FOR_NEXT_CALLER)
                    .filter(|&time| self.has_missed && free_at <= time)?
            };
            let requests = (shortfall.as_nanos() / least.as_nanos().max(1)) as u64;
            Some(Need { requests, first_leaves: leaves_at, last_leaves: leaves_at })
        });
        let may_ask = now >= self.quiet_until && (need.is_some() || self.full_until.is_none());
        let wanted = if may_ask { shortfall } else { Duration::ZERO };
        if wanted.is_zero() && !self.has_news() && !is_probe {
            let wait = self.quiet_until.saturating_sub(now).max(free_at.saturating_sub(now) / 8);
            self.has_missed &= !shortfall.is_zero();
            return if shortfall.is_zero() {
                Next::Stop
            } else {
                Next::Wait(wait.clamp(MIN_BACKOFF, MAX_BACKOFF))
            };
        }
        self.has_missed &= wanted.is_zero();
        let need = need.filter(|_| !wanted.is_zero());
        let patience = |leaves_at: Duration| leaves_at.saturating_sub(now + round_trip);
        Next::Call(Order {
            terms: self.terms.clone(),
            has_own_rates: self.has_own_rates,
            has_new_terms: mem::take(&mut self.has_new_terms),
            slot: self.terms.span_of(ONE),
            burst: self.burst_span(),
            debt: mem::take(&mut self.wallet.debt),
            credit: mem::take(&mut self.wallet.credit),
            pause_until: self.pause_until.take(),
            least: least.min(wanted),
            wanted,
            needed: need.map_or(Duration::ZERO, |it| {
                least.saturating_mul(it.requests.min(u32::MAX.into()) as u32)
            }),
            patience: need
                .map_or([LONGEST; 2], |it| [it.first_leaves, it.last_leaves].map(patience)),
        })
    }

    pub(super) fn granted(&mut self, now: Duration, order: &Order, grant: Grant) {
        let known = Some(self.wallet.round_trip).filter(|it| !it.is_zero());
        self.wallet.round_trip =
            known.map_or(grant.round_trip, |it| (it * 7 + grant.round_trip) / 8);
        if self.terms.rates != order.terms.rates {
            return;
        }
        // Counting from the answer makes the span late, never early.
        let start = now + grant.backlog;
        let length = round_down(grant.length, order.least);
        self.wallet.add(Span { start, length, at_once: grant.at_once });
        if length < order.wanted && !grant.backlog.is_zero() {
            // The timeline is busy for twice as long as this, so no slot is lost by waiting.
            let backoff = grant.backlog.mul_f64(0.25 + 0.25 * grant.chance).min(MAX_BACKOFF);
            let free_at = (start + length).saturating_sub(grant.round_trip);
            (self.full_until, self.quiet_until) = (Some((free_at, now + TRUST)), now + backoff);
        }
    }

    /// What holds the fleet back is told again. A credit is dropped, as it may have counted.
    pub(super) fn failed(&mut self, now: Duration, order: &Order) {
        self.wallet.debt = (self.wallet.debt + order.debt).min(LONGEST);
        self.pause_until = self.pause_until.max(order.pause_until).filter(|&until| until > now);
        self.has_new_terms |= order.has_new_terms && order.has_own_rates;
    }

    fn has_news(&self) -> bool {
        self.wallet.debt != self.wallet.credit || self.pause_until.is_some() || self.has_new_terms
    }

    fn shortfall(&mut self, now: Duration) -> Duration {
        self.expire(now);
        let Demand { requests, cost, .. } = self.waiters.total;
        let (request, waiting) =
            (self.request_span(), self.terms.span_of(Demand::new(requests, cost.max(requests))));
        let for_next_caller = if self.has_missed { request } else { Duration::ZERO };
        self.wallet.shortfall(now, waiting.max(for_next_caller), request)
    }

    /// What a typical waiter occupies.
    fn request_span(&self) -> Duration {
        let Demand { requests, cost, .. } = self.waiters.total;
        self.terms.span_of(Demand::new(1, cost.checked_div(requests).unwrap_or(1).max(1)))
    }

    fn burst_span(&self) -> Duration {
        self.terms.span_of(Demand::new(self.burst - 1, self.burst - 1))
    }

    fn note_miss(&mut self, now: Duration) {
        if self.wallet.slot_after(Duration::ZERO).is_none() {
            self.has_missed = true;
            self.wallet.note_demand(now, self.request_span());
        }
    }

    fn expire(&mut self, now: Duration) {
        self.wallet.expire(now, self.terms.span_of(ONE));
        self.full_until.take_if(|&mut (free_at, trusted_until)| now >= free_at.min(trusted_until));
    }

    fn forget_timeline(&mut self) {
        self.wallet.clear();
        (self.full_until, self.quiet_until) = Default::default();
    }

    fn set_pacer(&mut self, now: Duration) {
        // The fleet may have moved on to several rates, which can have no burst.
        self.burst = if self.terms.rates.len() == 1 { self.burst } else { 1 };
        let rates: Vec<_> =
            self.terms.rates.iter().map(|rate| rate.with_burst(self.burst)).collect();
        let is_valid = rates.iter().all(|rate| rate.validate().is_ok());
        self.pacer.set_rates(now, if is_valid { &rates } else { &self.terms.rates });
    }
}

/// Redis's answer to an [`Order`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Grant {
    /// How long the timeline was taken for, or else how much of a burst was left.
    pub(super) backlog: Duration,
    pub(super) at_once: Duration,
    pub(super) length: Duration,
    pub(super) round_trip: Duration,
    /// A random number from 0 to 1, so that processes don't all come back at once.
    pub(super) chance: f64,
}

fn burst_of(rates: &[Rate]) -> u64 {
    rates.iter().map(|rate| rate.burst()).min().unwrap_or(1)
}
