//! A silence is a spell in which nothing succeeds: an outage, or the rest of a rate limiter's window.

use std::time::Duration;

use super::Overload;
use crate::concurrency::{
    Evidence, Sample,
    auto::{
        Seconds,
        backoff::LONGEST_GAP,
        ceiling::{Meter, Start},
        moment::Moment,
    },
};

/// A try that takes this long to fail has hung. Such tries are far apart without a long gap.
const HANGING: Seconds = 0.25;

impl Overload {
    /// Next to nothing has succeeded `since` then.
    pub(super) fn back_off(&mut self, since: Seconds, sample: &Sample, moment: &Moment) {
        let since = self.silent_since().unwrap_or(since);
        let silence = (moment.now - since).max(0.0);
        let is_hanging = sample.rtt.as_secs_f64() > HANGING.max(2.0 * moment.duration);
        // Where successes are many, an early try costs little, and a late one can miss a whole window.
        let is_busy = self.meter.is_some_and(|it| it.rate() * LONGEST_GAP.0 > 1.0);
        let expected = if is_busy { silence } else { silence.max(self.last_silence) };
        let expected = if is_hanging { 0.0 } else { expected };
        let spacing = self.spacing(moment.now);
        self.backoff =
            Some(self.backoff.unwrap_or_default().step(since, spacing, expected, moment));
        self.evidence = Some(Evidence::NoSuccess { span: Duration::from_secs_f64(silence) });
    }

    /// A silence after successes after refusals is a rate limiter's empty spell, unless the backend
    /// hung. Any other is an outage, which says nothing of the rate.
    pub(super) fn end_silence(&mut self, since: Seconds, sample: &Sample, moment: &Moment) {
        // The backend may have been ready all through the last gap, so a short one doesn't count
        // against its rate. A long one does, as the next refusal would cost a large share.
        let gap = self.spacing(moment.now);
        let last_failure = Start {
            sequence: sample.sequence.saturating_sub(1),
            time: sample.started_at.as_secs_f64() - if gap <= LONGEST_GAP.0 { gap } else { 0.0 },
        };
        let silence = moment.now - since;
        let is_new = silence > 2.0 * self.last_silence.max(self.longest_window);
        self.last_silence = silence;
        let was_long = self.backoff.is_some_and(|it| it.is_beyond_chance());
        // Slow refusals can look like timeouts. But then the silence comes again.
        let was_hang = was_long && is_new && self.timeouts.are_latest();
        self.account.credit.on_silence_end();
        let Some(meter) = self
            .meter
            .as_mut()
            .filter(|it| !was_hang && it.has_success && silence < it.longest_spell())
        else {
            (self.meter, self.ceiling) = (Some(Meter::starting_at(last_failure)), None);
            return;
        };
        let (stretch, measured) = (meter.end_stretch(last_failure), meter.rate());
        let estimate = self.ceiling.map_or(measured, |it| meter.rate_after(silence, it.rate));
        self.evidence = Some(Evidence::RateLimited { per_second: measured });
        self.backoff = None;
        if was_long {
            self.suspicion.start_over(measured);
            self.longest_window = self.longest_window.max(silence);
        }
        // The pace must last through a whole window to be of use.
        self.pace(estimate, since, 2.0 * silence.max(stretch.seconds), moment);
    }
}
