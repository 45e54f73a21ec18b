//! Measuring: requests are grouped into rounds by when they start, and each round gives a reading.
//!
//! A request is timed to its response, or to the first data of its body, so a stream that goes on
//! for hours holds up nothing. Only where many streams have been seen to end is it timed to its
//! end, since a batching server slows down whole streams.

use super::{
    Seconds,
    geometric_mean::GeometricMean,
    reading::{MIN_DURATION, Reading},
};
use crate::{Outcome, concurrency::Sample};

/// A round aims for this relative error in its mean.
const PRECISION: f64 = 0.08;
/// Fewer requests than this say nothing of how much they vary.
const MIN_REQUESTS: f64 = 3.0;

/// A round is read once the requests that are still out have only this share of its time, or at
/// the latest after this many spans. They count with their time so far.
const NEGLIGIBLE: f64 = 0.1;
const PATIENCE_IN_SPANS: f64 = 8.0;

/// Running means remember about this many requests, and no one round has more than this weight.
const MEMORY: f64 = 1_000.0;
const MAX_WEIGHT: f64 = 0.3;
/// Keeps a few extreme requests from making every round long.
const MAX_SPREAD: f64 = 16.0;
/// Bodies are timed once this share of requests are streams, and until half of that.
const STREAM_SHARE: f64 = 0.2;

/// How long a round may go on for the sake of precision, in requests for each slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effort {
    Hasty = 2,
    Quick = 8,
    Thorough = 24,
}

#[derive(Clone, Copy, Debug, Default)]
struct Round {
    /// The sequence number of its first request.
    first: u64,
    began: Seconds,
    includes_bodies: bool,
    started: f64,
    held: f64,
    ignored: f64,
    in_flight_sum: f64,
    peak: usize,
    /// The requests that are still being timed, and the sum of their starts since `began`.
    out: f64,
    out_since: Seconds,
    /// The successes whose timing has ended, and the sums of their times and of the squares.
    successes: f64,
    sum: Seconds,
    squares: f64,
    fastest: Option<Seconds>,
    /// The successful answers, and the sum of their RTTs.
    answers: f64,
    rtt_sum: Seconds,
    /// `None` unless the limit was doubling, as each request adds a logarithm to compute.
    geometric_rtt: Option<GeometricMean>,
}

impl Round {
    fn answer(&mut self, rtt: Seconds) {
        self.answers += 1.0;
        self.rtt_sum += rtt;
        self.geometric_rtt.iter_mut().for_each(|mean| mean.add(rtt.max(MIN_DURATION)));
    }

    /// Ends a request's timing. Returns `time` if it counts, as that of a success does.
    fn stop(&mut self, sample: &Sample, time: Seconds) -> Option<Seconds> {
        self.out -= 1.0;
        self.ignored += f64::from(sample.outcome == Some(Outcome::Ignore));
        self.out_since -= sample.started_at.as_secs_f64() - self.began;
        (sample.outcome == Some(Outcome::Success)).then(|| {
            self.successes += 1.0;
            self.sum += time;
            self.squares += time * time;
            self.fastest = Some(self.fastest.map_or(time, |it| it.min(time)));
            time
        })
    }

    fn time_of_those_out(&self, now: Seconds) -> Seconds {
        if self.out > 0.0 { (self.out * (now - self.began) - self.out_since).max(0.0) } else { 0.0 }
    }
}

/// A mean that forgets old values.
#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    value: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, value: f64, weight: f64) {
        self.weight = self.weight.min(MEMORY) + weight;
        self.value += (value - self.value) * weight / self.weight;
    }
}

/// The round that requests now join, and the one before it while that awaits its answers.
#[derive(Clone, Debug, Default)]
pub(super) struct Rounds {
    current: Round,
    closed: Option<Round>,
    /// The means of recent readings' `rtt` and `time`, once a request has succeeded.
    typical: Option<(Seconds, Seconds)>,
    /// The variance of a request's time, over the square of their mean.
    spread: Mean,
    /// The share of successes that held their slot mostly for their body.
    streams: Mean,
}

impl Rounds {
    pub(super) fn has_success(&self) -> bool {
        self.typical.is_some()
    }

    /// The mean time to an answer.
    pub(super) fn rtt(&self) -> Seconds {
        self.typical.map_or(0.0, |(rtt, _)| rtt).max(MIN_DURATION)
    }

    /// The mean time for which a request has its slot.
    pub(super) fn duration(&self) -> Seconds {
        self.typical.map_or(0.0, |(_, time)| time).max(MIN_DURATION)
    }

    /// How long those in flight take to be replaced. Slow requests count for more in that, as
    /// they fill more of the slots.
    pub(super) fn span(&self) -> Seconds {
        self.duration() * (1.0 + self.spread.value)
    }

    /// Has the current round take the geometric mean too.
    pub(super) fn take_geometric_mean(&mut self) {
        self.current.geometric_rtt.get_or_insert_default();
    }

    pub(super) fn on_start(&mut self, now: Seconds, in_flight: usize, is_held: bool) {
        let round = &mut self.current;
        round.started += 1.0;
        round.held += f64::from(is_held);
        round.in_flight_sum += in_flight as f64;
        round.peak = round.peak.max(in_flight);
        round.out += 1.0;
        round.out_since += now - round.began;
    }

    /// Returns the request's time, if a round has just taken it.
    pub(super) fn on_first_data(&mut self, sample: &Sample) -> Option<Seconds> {
        let rtt = sample.first_data?.as_secs_f64();
        self.typical.get_or_insert((rtt, rtt));
        let round = self.round_of(sample)?;
        round.answer(rtt);
        if round.includes_bodies { None } else { round.stop(sample, rtt) }
    }

    /// Returns the request's time, if a round has just taken it.
    pub(super) fn on_finish(&mut self, sample: &Sample) -> Option<Seconds> {
        let held = sample.held.as_secs_f64();
        let rtt = sample.first_data.map_or(held, |it| it.as_secs_f64());
        let is_success = sample.outcome == Some(Outcome::Success);
        if is_success {
            if self.streams.weight == 0.0 {
                self.typical = Some((rtt, held));
            }
            let is_stream = sample.first_data.is_some() && held > 2.0 * rtt;
            self.streams.add(f64::from(is_stream), 1.0);
        }
        let (round, is_answer) = (self.round_of(sample)?, sample.first_data.is_none());
        if is_answer && is_success {
            round.answer(rtt);
        }
        if is_answer || round.includes_bodies { round.stop(sample, held) } else { None }
    }

    fn round_of(&mut self, sample: &Sample) -> Option<&mut Round> {
        let mut rounds = [Some(&mut self.current), self.closed.as_mut()].into_iter().flatten();
        rounds.find(|round| sample.sequence >= round.first)
    }

    /// Forgets the rounds so far, as their requests started under another limit.
    pub(super) fn restart(&mut self, now: Seconds, next_sequence: u64) {
        let least = if self.current.includes_bodies { STREAM_SHARE / 2.0 } else { STREAM_SHARE };
        let includes_bodies = self.streams.value > least;
        self.current =
            Round { first: next_sequence, began: now, includes_bodies, ..Round::default() };
        self.closed = None;
    }

    /// Whether the current round has enough requests, and the one before it has been read.
    pub(super) fn has_enough(&self, now: Seconds, effort: Effort, limit: usize) -> bool {
        let round = &self.current;
        // A very fast backend would otherwise have a round read every few requests.
        let is_too_short = effort == Effort::Thorough && now - round.began < MIN_DURATION;
        if is_too_short || self.closed.is_some() {
            return false;
        }
        let slots = if round.held > 0.0 { limit } else { round.peak } as f64;
        let is_precise = round.started >= self.requests_for_precision()
            || round.started >= f64::from(effort as u8) * slots;
        let least = if effort == Effort::Hasty { 1.0 } else { MIN_REQUESTS };
        if !is_precise || round.started < least {
            return false;
        }
        // Slots that streams keep for good never turn over, so time can stand in for them.
        round.started >= slots
            || (round.peak >= limit && now - round.began >= PATIENCE_IN_SPANS * self.span())
    }

    pub(super) fn has_closed(&self) -> bool {
        self.closed.is_some()
    }

    fn requests_for_precision(&self) -> f64 {
        self.spread.value / PRECISION.powi(2)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.current.started == 0.0
    }

    /// Begins the next round. If the one before has yet to be read, this reads it as it is.
    pub(super) fn close(&mut self, now: Seconds, next_sequence: u64) -> Option<Reading> {
        let (reading, current) = (self.read(now), self.current);
        self.restart(now, next_sequence);
        self.closed = Some(current);
        reading
    }

    /// The most in flight in the closed round, if every result of it was ignored. Such a round
    /// gives no reading.
    pub(super) fn peak_if_ignored(&self) -> Option<usize> {
        self.closed.as_ref().filter(|it| it.ignored == it.started).map(|it| it.peak)
    }

    /// Reads the closed round, if it has its answers.
    pub(super) fn poll(&mut self, now: Seconds) -> Option<Reading> {
        let round = self.closed.as_ref()?;
        let is_nearly_done = now - self.current.began >= self.span()
            && round.time_of_those_out(now) <= NEGLIGIBLE * round.sum;
        let is_overdue = now >= self.deadline(round);
        if round.out == 0.0 || is_nearly_done || (is_overdue && round.successes > 0.0) {
            return self.read(now);
        }
        // Later requests have overtaken all of it, so it was long polls, and says nothing.
        self.closed.take_if(|_| is_overdue && self.current.successes > 0.0);
        None
    }

    /// How long the closed `round` is waited for.
    fn deadline(&self, round: &Round) -> Seconds {
        self.current.began
            + PATIENCE_IN_SPANS * self.span().max(round.sum / round.successes.max(1.0))
    }

    fn read(&mut self, now: Seconds) -> Option<Reading> {
        let round = self.closed.take().filter(|it| it.successes + it.out > 0.0)?;
        // After a lull, it is read long after it was due.
        let out = round.time_of_those_out(now.min(self.deadline(&round)));
        let requests = round.successes + round.out;
        let time = (round.sum + out) / requests;
        let has_own_rtt = round.includes_bodies && round.answers > 0.0;
        let rtt = if has_own_rtt { round.rtt_sum / round.answers } else { time };

        let mut own_spread = 0.0;
        if requests > 1.0 && time > 0.0 {
            let squares = round.squares + out * out / round.out.max(1.0);
            own_spread = ((squares / time.powi(2) - requests) / (requests - 1.0)).max(0.0);
            self.spread.add(own_spread.min(MAX_SPREAD), requests - 1.0);
        }
        let weight = (requests / (1.0 + self.requests_for_precision())).min(MAX_WEIGHT);
        let blend = |old: f64, new: f64| old + weight * (new - old);
        self.typical = self.typical.map(|old| (blend(old.0, rtt), blend(old.1, time)));

        // A few requests can agree by chance, so at first they are taken to vary by their mean.
        let doubt = MIN_REQUESTS / (MIN_REQUESTS + self.spread.weight);
        Some(Reading {
            requests,
            in_flight: round.in_flight_sum / round.started,
            peak: round.peak as f64,
            held_share: round.held / round.started,
            rtt,
            time,
            includes_bodies: round.includes_bodies,
            fastest: round.fastest.unwrap_or(time).max(MIN_DURATION),
            slow: (time * (1.0 + own_spread * (requests - 1.0) / requests)).max(MIN_DURATION),
            variance: (self.spread.value.max(own_spread) + doubt) / requests,
            geometric_rtt: round.geometric_rtt.unwrap_or_default(),
        })
    }
}
