//! What a request keeps of its charge.

use std::{num::NonZeroU64, time::Duration};

use crate::clock::Stamp;

/// Which schedule a request was charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Account {
    Real = 1,
    /// That of a bucket which only observes.
    Shadow = 2,
    None = 3,
}

const ACCOUNT_BITS: u32 = 2;

/// Every request carries one, and copies it several times. Two whole words stay in registers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Receipt {
    charged_at: Stamp,
    number_and_account: NonZeroU64,
}

impl Receipt {
    /// That of a request which was not charged.
    pub(super) const EXEMPT: Self =
        Self { charged_at: Stamp::NEVER, number_and_account: NonZeroU64::MAX };

    #[inline(always)]
    pub(super) fn new(now: Duration, number: u64, account: Account) -> Self {
        let packed = NonZeroU64::new(number << ACCOUNT_BITS | account as u64);
        Self { charged_at: Stamp::of(now), number_and_account: packed.unwrap_or(NonZeroU64::MAX) }
    }

    pub(super) fn is_exempt(self) -> bool {
        self.number_and_account == Self::EXEMPT.number_and_account
    }

    pub(super) fn charged_at(self) -> Duration {
        self.charged_at.time()
    }

    /// Charges are numbered from 1, in the order in which they leave.
    pub(super) fn number(self) -> u64 {
        self.number_and_account.get() >> ACCOUNT_BITS
    }

    pub(super) fn is_in(self, account: Account) -> bool {
        self.number_and_account.get() % (1 << ACCOUNT_BITS) == account as u64
    }
}
