//! The account of one cap.

use std::{collections::VecDeque, time::Duration};

use super::{plan::Windows, stage::Cap};

/// A stage is met when successes reach this many tenths of a cap.
const MET_TENTHS: u64 = 9;

/// Random arrivals leave lulls of up to this share of the cap, or this many units.
const CHANCE_LULL: f64 = 0.04;
const CHANCE_LULL_UNITS: f64 = 8.0;

/// With no earlier window to go by, a long lull is taken as a sign of this much more to come.
const FIRST_WINDOW_GUESS: f64 = 0.5;

/// A sliding window is counted in this many slices, and holds back about one slice's worth.
pub(crate) const SLICES: u32 = 48;

/// How many whole `length`s fit in `span`, and how long they are together.
pub(crate) fn whole(span: Duration, length: Duration) -> (u64, Duration) {
    let count = span.as_nanos() / length.as_nanos();
    let rest = Duration::from_nanos((span.as_nanos() % length.as_nanos()) as u64);
    (u64::try_from(count).unwrap_or(u64::MAX), span - rest)
}

/// How far demand falls behind an even flow, as a share of the cap. A sender that is quiet for
/// half of each window has to be allowed half of the cap at once.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Lull {
    pub(crate) now: f64,
    pub(crate) peak: f64,
    pub(crate) previous_peak: f64,
    /// The long lulls of this window that traffic has ended. A campaign at noon leaves two lulls of
    /// half a day, and tomorrow's may come at dawn.
    pub(crate) ended: f64,
}

impl Lull {
    pub(crate) fn lead(self) -> f64 {
        self.peak.max(self.previous_peak)
    }

    fn grow(&mut self, share_of_window: f64) {
        self.now = (self.now + share_of_window).min(1.0);
        let is_first_window = self.previous_peak == 0.0;
        let to_come = if is_first_window {
            FIRST_WINDOW_GUESS * (self.now - CHANCE_LULL).max(0.0)
        } else {
            0.0
        };
        self.peak = self.peak.max((self.now + self.ended + to_come).min(1.0));
    }
}

/// What was used in each recent slice of time, oldest first. The last slice holds the present.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Slices {
    pub(crate) used: VecDeque<u64>,
    total: u64,
}

impl Slices {
    pub(crate) fn new(used: impl IntoIterator<Item = u64>) -> Self {
        let mut slices = Self { used: VecDeque::from([0; SLICES as usize + 1]), total: 0 };
        used.into_iter().for_each(|used| slices.push(used));
        slices
    }

    fn push(&mut self, used: u64) {
        self.total =
            self.total.saturating_sub(self.used.pop_front().unwrap_or(0)).saturating_add(used);
        self.used.push_back(used);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Window {
    pub(crate) cap: Cap,
    pub(crate) start: Duration,
    /// Units sent in this window, or leased to a process that may yet send them.
    pub(crate) used: u64,
    pub(crate) succeeded: u64,
    /// The same for the window before, if it was of this stage: answers can come after its end.
    pub(crate) previous_succeeded: Option<u64>,
    pub(crate) lull: Lull,
    pub(crate) slices: Option<Box<Slices>>,
}

impl Window {
    /// The window of `cap` that takes over at `now` from the `old` ones, with what they have used.
    pub(crate) fn after(old: &[Self], cap: Cap, kind: Windows, now: Duration) -> Self {
        // The shortest one that is at least as long has seen all that the new one must count.
        let nearest = old.iter().find(|old| old.cap.window >= cap.window).or(old.last());
        let same = nearest.filter(|old| old.cap.window == cap.window);
        let slices = (kind == Windows::Sliding).then(|| {
            let kept = same.and_then(|same| same.slices.clone());
            kept.unwrap_or_else(|| Box::new(Slices::new(nearest.map(Self::counted))))
        });
        Self {
            cap,
            start: same.map_or(now, |same| same.start),
            used: nearest.map_or(0, |old| old.used),
            succeeded: 0,
            previous_succeeded: None,
            lull: nearest.map_or_else(Lull::default, |old| old.lull),
            slices,
        }
    }

    pub(crate) fn end(&self) -> Duration {
        self.start + self.cap.window
    }

    /// When the window, or its current slice, ends.
    pub(crate) fn next_boundary(&self, now: Duration) -> Duration {
        match self.slices {
            Some(_) => self.end().min(whole(now, self.slice()).1 + self.slice()),
            None => self.end(),
        }
    }

    /// What counts against the cap.
    #[inline]
    pub(crate) fn counted(&self) -> u64 {
        self.slices.as_ref().map_or(self.used, |slices| slices.total.max(self.used))
    }

    #[inline]
    pub(crate) fn remaining(&self) -> u64 {
        self.cap.limit.saturating_sub(self.counted())
    }

    pub(crate) fn pass_time(&mut self, mut from: Duration, to: Duration) {
        let passed = self.slices_between(from, to).min(u64::from(SLICES) + 1);
        if let Some(slices) = &mut self.slices {
            (0..passed).for_each(|_| slices.push(0));
        }
        if to >= self.end() {
            let (count, span) = whole(to - self.start, self.cap.window);
            self.start += span;
            self.lull.grow(self.start.saturating_sub(from).div_duration_f64(self.cap.window));
            self.lull =
                Lull { now: self.lull.now, previous_peak: self.lull.peak, ..Lull::default() };
            self.previous_succeeded = Some(if count == 1 { self.succeeded } else { 0 });
            (self.used, self.succeeded, from) = (0, 0, self.start);
        }
        self.lull.grow(to.saturating_sub(from).div_duration_f64(self.cap.window));
    }

    pub(crate) fn note_arrivals(&mut self, units: u64) {
        let (lull, cap) = (&mut self.lull, self.cap.limit as f64);
        let left = (lull.now - units as f64 / cap).max(0.0);
        let chance = CHANCE_LULL.max(CHANCE_LULL_UNITS / cap);
        lull.ended = (lull.ended + lull.now.max(chance) - left.max(chance)).clamp(0.0, 1.0);
        lull.now = left;
    }

    #[inline]
    pub(crate) fn charge(&mut self, units: u64) {
        self.used += units;
        if let Some(slices) = &mut self.slices {
            slices.total += units;
            slices.used[SLICES as usize] += units;
        }
    }

    /// Undoes a charge that was made at `charged_at`, as far as it still counts.
    pub(crate) fn refund(&mut self, units: u64, charged_at: Duration, now: Duration) {
        if charged_at >= self.start {
            self.used = self.used.saturating_sub(units);
        }
        let age = self.slices_between(charged_at, now);
        if let (Some(slices), Some(index)) = (&mut self.slices, u64::from(SLICES).checked_sub(age))
        {
            let refund = units.min(slices.used[index as usize]);
            slices.used[index as usize] -= refund;
            slices.total -= refund;
        }
    }

    /// Counts successes toward the window in which they were charged. Returns whether it is met.
    #[inline]
    pub(crate) fn succeed(&mut self, units: u64, charged_at: Duration) -> bool {
        let count = if charged_at >= self.start {
            Some(&mut self.succeeded)
        } else {
            self.previous_succeeded.as_mut().filter(|_| charged_at + self.cap.window >= self.start)
        };
        count.is_some_and(|count| {
            *count = count.saturating_add(units);
            count.saturating_mul(10) >= self.cap.limit * MET_TENTHS
        })
    }

    fn slice(&self) -> Duration {
        self.cap.window / SLICES + Duration::from_nanos(1)
    }

    fn slices_between(&self, from: Duration, to: Duration) -> u64 {
        whole(to, self.slice()).0.saturating_sub(whole(from, self.slice()).0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAP: Cap = Cap { limit: 100, window: minutes(60) };

    const fn minutes(count: u64) -> Duration {
        Duration::from_secs(60 * count)
    }

    /// A window that was charged 70 units at minute 50, and has been brought up to minute `now`.
    fn charged(kind: Windows, now: u64) -> Window {
        let mut window = Window::after(&[], CAP, kind, Duration::ZERO);
        window.pass_time(Duration::ZERO, minutes(50));
        window.charge(70);
        window.pass_time(minutes(50), minutes(now));
        window
    }

    #[test]
    fn a_charge_counts_until_a_fixed_window_ends_and_for_a_whole_sliding_one() {
        let remaining = |kind| [59, 60, 110, 112].map(|now| charged(kind, now).remaining());
        assert_eq!(remaining(Windows::Fixed), [30, 100, 100, 100]);
        assert_eq!(remaining(Windows::Sliding), [30, 30, 30, 100]);
    }

    #[test]
    fn a_refund_frees_only_what_its_own_charge_still_holds() {
        for kind in [Windows::Fixed, Windows::Sliding] {
            for now in [55, 70, 200] {
                let mut window = charged(kind, now);
                window.charge(10);
                window.refund(70, minutes(50), minutes(now));
                assert_eq!(window.remaining(), 90, "{kind:?} at minute {now}");
            }
        }
    }

    #[test]
    fn a_late_success_counts_toward_the_window_of_its_charge() {
        let mut window = charged(Windows::Fixed, 55);
        assert!(!window.succeed(89, minutes(50)));
        window.pass_time(minutes(55), minutes(61));
        assert!(!window.succeed(1, minutes(61)));
        assert!(window.succeed(1, minutes(50)));
        window.pass_time(minutes(61), minutes(121));
        assert!(!window.succeed(100, minutes(50)));
    }

    #[test]
    fn a_new_cap_takes_over_what_was_used() {
        let old = [charged(Windows::Fixed, 55)];
        let after = |limit, window| {
            let window = Window::after(&old, Cap { limit, window }, Windows::Fixed, minutes(55));
            (window.remaining(), window.end())
        };
        assert_eq!(after(50, minutes(60)), (0, minutes(60)));
        assert_eq!(after(80, minutes(10)), (10, minutes(65)));
    }
}
