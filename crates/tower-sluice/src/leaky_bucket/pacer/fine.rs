//! Time that is finer than a nanosecond.

use crate::clock::Stamp;

/// Nanoseconds with 32 bits of fraction, so that a slot of 1/7 s doesn't drift.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, packed(4))] // Each key has two of these for each rate.
pub(super) struct Fine {
    nanos: u64,
    fraction: u32,
}

impl Fine {
    pub(super) const ZERO: Self = Self { nanos: 0, fraction: 0 };
    const FRACTION_BITS: u32 = u32::BITS;

    #[inline]
    pub(super) fn of(time: Stamp) -> Self {
        Self { nanos: time.nanos(), fraction: 0 }
    }

    pub(super) fn from_bits(bits: u128) -> Self {
        let nanos = u64::try_from(bits >> Self::FRACTION_BITS).unwrap_or(u64::MAX);
        Self { nanos, fraction: bits as u32 }
    }

    #[inline]
    pub(super) fn bits(self) -> u128 {
        u128::from(self.nanos) << Self::FRACTION_BITS | u128::from(self.fraction)
    }

    #[inline(always)]
    pub(super) fn plus(self, count: u64, slot: Self) -> Self {
        let fraction = u128::from(self.fraction) + u128::from(slot.fraction) * u128::from(count);
        let nanos = u128::from(self.nanos) + u128::from(slot.nanos) * u128::from(count);
        let nanos = u64::try_from(nanos + (fraction >> Self::FRACTION_BITS)).unwrap_or(u64::MAX);
        Self { nanos, fraction: fraction as u32 }
    }

    pub(super) fn minus(self, other: Self) -> Self {
        Self::from_bits(self.bits().saturating_sub(other.bits()))
    }

    #[inline]
    pub(super) fn rounded_up(self) -> Stamp {
        Stamp::from_nanos(self.nanos.saturating_add((self.fraction > 0).into()))
    }
}
