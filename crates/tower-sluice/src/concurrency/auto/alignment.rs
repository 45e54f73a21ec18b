//! Keeping the wave in step with other clients of the backend, when their clocks differ from ours.
//!
//! Their waves show in our RTTs. If those peak before or after our own high half, we shift it.

use std::f64::consts::PI;

use super::Seconds;

/// It listens for at least and at most this many halves before it decides.
const HALVES: (u32, u32) = (6, 128);
/// A wave is heard, and is off ours, at this many standard errors. The first is high, since requests
/// that queue together are slow together, and a false shift takes a client out of step.
const HEARD: f64 = 5.0;
const OFF: f64 = 3.0;
/// A shift of less than this share of a half isn't made, so clients with good clocks stay on them.
const MIN_SHIFT: f64 = 0.1;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Alignment {
    /// What to add to the wall clock.
    pub(super) offset: Seconds,
    half: Seconds,
    halves: u32,
    /// By the quarter of the cycle in which they started: how many requests, and their total time.
    quarters: [(f64, Seconds); 4],
    squares: f64,
}

impl Alignment {
    /// `started_at` is on the wall clock.
    pub(super) fn on_success(&mut self, started_at: Seconds, time: Seconds) {
        let index = (2.0 * (started_at + self.offset) / self.half) as u64 % 4;
        let (count, sum) = &mut self.quarters[index as usize];
        (*count, *sum) = (*count + 1.0, *sum + time);
        self.squares += time * time;
    }

    /// A half of this length begins.
    pub(super) fn on_half(&mut self, half: Seconds) {
        let fresh = Self { offset: self.offset, half, ..Self::default() };
        self.halves += 1;
        if half != self.half || self.halves > HALVES.1 {
            *self = fresh;
        }
        let is_whole_cycles = self.halves >= HALVES.0 && self.halves.is_multiple_of(2);
        if !is_whole_cycles || self.quarters.iter().any(|&(count, _)| count == 0.0) {
            return;
        }
        let (count, sum) =
            self.quarters.iter().fold((0.0, 0.0), |all, it| (all.0 + it.0, all.1 + it.1));
        // The error of a sum of four means. Few requests start just after a cut, so they differ.
        let variance = self.squares / count - (sum / count).powi(2);
        let error = self.quarters.iter().map(|(count, _)| variance / count).sum::<f64>().sqrt();
        // Our high half is the second. A wave that leads ours by a quarter peaks in the middle two.
        let [a, b, c, d] = self.quarters.map(|(count, sum)| sum / count);
        let (in_step, leading) = (c + d - a - b, b + c - a - d);
        if in_step.hypot(leading) > HEARD * error {
            let shift = leading.atan2(in_step) / PI;
            let is_off = shift.abs() > MIN_SHIFT && (in_step < 0.0 || leading.abs() > OFF * error);
            *self = Self { offset: self.offset + if is_off { shift * half } else { 0.0 }, ..fresh };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Alignment;

    /// The offset after hearing a wave whose halves last a second, and begin `early`.
    fn offset_after_hearing(early: f64) -> f64 {
        let mut alignment = Alignment::default();
        for tick in 10_000..14_000 {
            let time = f64::from(tick) / 100.0;
            if tick % 100 == 0 {
                alignment.on_half(1.0);
            }
            alignment.on_success(time, if (time + early) % 2.0 >= 1.0 { 1.2 } else { 1.0 });
        }
        alignment.offset
    }

    #[test]
    fn it_shifts_to_a_wave_that_is_early_or_late_and_stays_with_one_that_is_close() {
        for early in [0.3, -0.45, 0.8] {
            assert!((offset_after_hearing(early) - early).abs() < 0.1, "{early}");
        }
        assert_eq!(offset_after_hearing(0.04), 0.0);
    }
}
