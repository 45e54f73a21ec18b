//! The bound on what a correction can cost.

use std::time::Duration;

use super::{Rate, schedule::Correction};
use crate::cost::{Cost, Unit};

/// Lowers what `correction` adds, so that it takes no longer than `room` under any of `rates`.
pub(super) fn bounded(
    correction: Correction,
    room: Duration,
    rates: impl Iterator<Item = Rate>,
) -> Correction {
    let Correction { estimated, actual, .. } = correction;
    let fit = |rate: Rate| {
        let extra = rate.unit().of(actual).saturating_sub(rate.unit().of(estimated));
        let most = rate.units_in(room) as u64;
        if extra > most { most as f64 / extra as f64 } else { 1.0 }
    };
    let share = rates.map(fit).fold(1.0, f64::min);
    let [input, output] = [Unit::Input, Unit::Output].map(|unit| {
        let (estimated, actual) = (unit.of(estimated), unit.of(actual));
        let extra = (share * actual.saturating_sub(estimated) as f64).round() as u64;
        if share < 1.0 { actual.min(estimated.saturating_add(extra)) } else { actual }
    });
    Correction { actual: Cost::new(input, output), ..correction }
}
