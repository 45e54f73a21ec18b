//! Leasing quota from a store, as pure state machines.
//!
//! A process spends only quota that the store has already recorded as used: its lease. It applies
//! each change to its own view at once, and keeps it in a journal. An exchange with the store has
//! three steps, between which the driver does the I/O:
//!
//! 1. [`LeaseState::begin`] moves the journal, and the wish for quota, into a [`Draft`].
//! 2. [`Draft::propose`] replays the journal on the loaded record, and takes a lease from it.
//! 3. Once that [`Proposal`] has been swapped in, [`LeaseState::commit`] makes it the process's
//!    view. After a lost race, step 2 is repeated. After an error, [`LeaseState::abort`] takes the
//!    journal back.

mod draft;
mod journal;
mod record;
mod state;
#[cfg(test)]
mod tests;

pub use self::record::Record;
pub(super) use self::{
    draft::{Draft, IfBlank, Proposal},
    state::{LeaseState, Toss},
};
