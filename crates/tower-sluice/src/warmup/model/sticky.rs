//! The hash that decides a sticky user's side.
//!
//! It must never change: processes of different releases have to agree on it.

const FNV_OFFSET: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x0100_0000_01b3;

/// No text has this byte, so the parts of a hash can't run into each other.
const SEPARATOR: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StableHash(pub(crate) u64);

impl StableHash {
    /// FNV-1a of the layer's name and the text, mixed so that similar texts land far apart.
    pub(crate) fn of(layer: &str, text: &str) -> Self {
        let bytes = layer.bytes().chain([SEPARATOR]).chain(text.bytes());
        let add = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME);
        Self(bytes.fold(FNV_OFFSET, add)).next()
    }

    /// Another hash that is unrelated to this one: a step of SplitMix64.
    pub(crate) fn next(self) -> Self {
        let bits = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ (bits >> 31))
    }

    /// From 0 up to 1. A user has moved once the percentage is above this.
    pub(crate) fn fraction(self) -> f64 {
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }
}
