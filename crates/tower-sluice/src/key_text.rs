//! The text by which keys are compared, in bounded memory.

use std::{
    cell::Cell,
    fmt::{self, Display, Write},
};

/// A longer key is kept as this much of its start, and a hash of the rest.
const MAX_KEPT_BYTES: usize = 256;

/// What follows the start of a longer key: a `#`, and 128 bits in hex.
const SUFFIX_BYTES: usize = 1 + 32;

/// FNV-1a. A fleet names its buckets by these keys, so the hash must be the same in every process.
const FNV_OFFSET: u128 = 0x6c62272e_07bb0142_62b82175_6295c58d;
const FNV_PRIME: u128 = 0x00000000_01000000_00000000_0000013b;

/// Lends `key` to `look_up`, in the form in which the key of a request would be.
pub(crate) fn with_key<R>(key: impl Display, look_up: impl FnOnce(&str) -> R) -> R {
    KeyText::lend(|text| write!(text, "{key}"), look_up)
}

/// A key without the hash of its rest. Stored warm-ups are named by that.
pub(crate) fn start_of(key: &str) -> &str {
    if key.len() > MAX_KEPT_BYTES { &key[..key.len() - SUFFIX_BYTES] } else { key }
}

pub(crate) struct KeyText {
    start: String,
    hash_of_rest: Option<u128>,
}

impl KeyText {
    /// Writes a key into a reused buffer, so that looking up a known key allocates nothing.
    #[inline]
    pub(crate) fn lend<R>(
        write: impl FnOnce(&mut Self) -> fmt::Result,
        read: impl FnOnce(&str) -> R,
    ) -> R {
        thread_local! {
            static BUFFER: Cell<String> = const { Cell::new(String::new()) };
        }
        let mut text =
            Self { start: BUFFER.try_with(Cell::take).unwrap_or_default(), hash_of_rest: None };
        text.start.clear();
        // If a user's `Display` fails, what it wrote until then is the key.
        let _ = write(&mut text);
        if let Some(hash) = text.hash_of_rest {
            let _ = write!(text.start, "#{hash:032x}");
        }
        let result = read(&text.start);
        let _ = BUFFER.try_with(|buffer| buffer.set(text.start));
        result
    }

    #[cold]
    fn write_past_the_limit(&mut self, part: &str) {
        let room = if self.hash_of_rest.is_some() { 0 } else { MAX_KEPT_BYTES - self.start.len() };
        let (kept, rest) =
            (0..=room).rev().find_map(|end| part.split_at_checked(end)).unwrap_or_default();
        self.start.push_str(kept);
        let mix = |hash: u128, byte| (hash ^ u128::from(byte)).wrapping_mul(FNV_PRIME);
        self.hash_of_rest = Some(rest.bytes().fold(self.hash_of_rest.unwrap_or(FNV_OFFSET), mix));
    }
}

impl Write for KeyText {
    #[inline]
    fn write_str(&mut self, part: &str) -> fmt::Result {
        if self.hash_of_rest.is_none() && self.start.len() + part.len() <= MAX_KEPT_BYTES {
            self.start.push_str(part);
        } else {
            self.write_past_the_limit(part);
        }
        Ok(())
    }
}

/// A key as its state keeps it. Most are short enough to need no allocation, and no second look
/// into memory that is probably not in the cache.
pub(crate) enum StoredKey {
    Short { len: u8, bytes: [u8; 22] },
    Long(Box<[u8]>),
}

impl StoredKey {
    pub(crate) fn new(key: &str) -> Self {
        let mut bytes = [0; 22];
        match bytes.get_mut(..key.len()) {
            Some(start) => start.copy_from_slice(key.as_bytes()),
            None => return Self::Long(key.as_bytes().into()),
        }
        Self::Short { len: key.len() as u8, bytes }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Short { len, bytes } => &bytes[..usize::from(*len)],
            Self::Long(bytes) => bytes,
        }
    }
}
