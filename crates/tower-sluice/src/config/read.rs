//! Reading tables of settings, with errors that name the key in every format.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use serde::de::{
    DeserializeSeed, Deserializer, Error, Expected, MapAccess, SeqAccess, Unexpected, Visitor,
};

use super::scalar::{Scalar, normalize};

/// The longest key, name or value.
const MAX_TEXT_BYTES: usize = 4_096;
/// The most keys in a table of settings. Only a table that accepts extra keys can have so many.
const MAX_KEYS: usize = 100;
/// How much of the user's text an error repeats.
const EXCERPT_CHARS: usize = 60;

/// A value under a key. It is written as a scalar, a list or a table; the other forms are errors.
pub(super) trait Setting: Sized {
    /// Completes "it must be ...".
    const ALLOWED: &'static str;
    /// The most of these that one list or table may have.
    const MAX_COUNT: usize = usize::MAX;

    fn from_text(_text: &str) -> Option<Self> {
        None
    }

    /// [`ALLOWED`](Self::ALLOWED), for a value that was written as text.
    fn allowed_as_text() -> &'static str {
        Self::ALLOWED
    }

    fn from_list<'de, A: SeqAccess<'de>>(key: &str, _list: A) -> Result<Self, A::Error> {
        Err(mismatch::<Self, _>(key, "a list"))
    }

    fn from_table<'de, A: MapAccess<'de>>(key: &str, _table: A) -> Result<Self, A::Error> {
        Err(mismatch::<Self, _>(key, "a table"))
    }
}

fn mismatch<T: Setting, E: Error>(key: &str, found: impl fmt::Display) -> E {
    E::custom(format_args!("`{key}` is {found}, but must be {}", T::ALLOWED))
}

/// The start of `text`, for an error message.
fn excerpt(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

fn check_length<E: Error>(what: impl fmt::Display, text: &str) -> Result<(), E> {
    if text.len() <= MAX_TEXT_BYTES {
        return Ok(());
    }
    let (start, bytes) = (excerpt(text), text.len());
    Err(E::custom(format_args!(
        "{what} is {start:?}, of {bytes} bytes, but may have at most {MAX_TEXT_BYTES}"
    )))
}

/// Called as entries are read, so that the rest of an oversized list or table is never built.
fn check_count<E: Error>(what: impl fmt::Display, count: usize, max: usize) -> Result<(), E> {
    if count <= max {
        return Ok(());
    }
    Err(E::custom(format_args!("{what} has too many entries: it may have at most {max}")))
}

impl<T: Scalar> Setting for T {
    const ALLOWED: &'static str = T::ALLOWED;
    const MAX_COUNT: usize = T::MAX_COUNT;

    fn from_text(text: &str) -> Option<Self> {
        T::parse(text)
    }
}

/// A list of one may be written without its brackets.
impl<T: Setting> Setting for Vec<T> {
    const ALLOWED: &'static str = "a list";

    fn from_text(text: &str) -> Option<Self> {
        T::from_text(text).map(|item| vec![item])
    }

    fn allowed_as_text() -> &'static str {
        T::allowed_as_text()
    }

    fn from_list<'de, A: SeqAccess<'de>>(key: &str, mut list: A) -> Result<Self, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(Named::new(key))? {
            items.push(item.ok_or_else(|| mismatch::<T, A::Error>(key, "empty"))?);
            check_count(format_args!("`{key}`"), items.len(), T::MAX_COUNT)?;
        }
        Ok(items)
    }
}

impl<T: Setting> Setting for BTreeMap<String, T> {
    const ALLOWED: &'static str = "a table of names and values";

    fn from_table<'de, A: MapAccess<'de>>(key: &str, mut table: A) -> Result<Self, A::Error> {
        let mut map = Self::new();
        while let Some(name) = table.next_key::<String>()? {
            check_length(format_args!("a name in `{key}`"), &name)?;
            let value = table.next_value_seed(Named::new(&excerpt(&name)))?;
            map.extend(value.map(|value| (name, value)));
            check_count(format_args!("`{key}`"), map.len(), T::MAX_COUNT)?;
        }
        Ok(map)
    }
}

/// Reads the value of `key`. A null is `None`.
pub(super) struct Named<'a, T>(&'a str, PhantomData<T>);

impl<'a, T: Setting> Named<'a, T> {
    pub(super) fn new(key: &'a str) -> Self {
        Self(key, PhantomData)
    }

    fn text<E: Error>(self, text: &str) -> Result<Option<T>, E> {
        let (key, allowed) = (self.0, T::allowed_as_text());
        check_length(format_args!("`{key}`"), text)?;
        T::from_text(text.trim()).map(Some).ok_or_else(|| {
            E::custom(format_args!("`{key}` is {:?}, but must be {allowed}", excerpt(text)))
        })
    }
}

impl<'de, T: Setting> DeserializeSeed<'de> for Named<'_, T> {
    type Value = Option<T>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Option<T>, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_as_text {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E: Error>(self, value: $type) -> Result<Option<T>, E> {
            self.text(&value.to_string())
        })*
    };
}

impl<'de, T: Setting> Visitor<'de> for Named<'_, T> {
    type Value = Option<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` to be {}", self.0, T::ALLOWED)
    }

    visit_as_text!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);

    fn visit_str<E: Error>(self, text: &str) -> Result<Option<T>, E> {
        self.text(text)
    }

    fn visit_unit<E: Error>(self) -> Result<Option<T>, E> {
        Ok(None)
    }

    fn visit_none<E: Error>(self) -> Result<Option<T>, E> {
        Ok(None)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Option<T>, A::Error> {
        T::from_list(self.0, list).map(Some)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Option<T>, A::Error> {
        T::from_table(self.0, table).map(Some)
    }
}

/// Reads a key that is in `known` or that `is_extra` accepts, and is not among those `seen`.
pub(super) struct Key<'a> {
    pub(super) known: &'static [&'static str],
    pub(super) is_extra: fn(&str) -> bool,
    pub(super) seen: &'a mut Vec<String>,
}

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = String;

    // The error is made here so that the format can point at the key's own line.
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<String, D::Error> {
        let written: String = serde::Deserialize::deserialize(deserializer)?;
        check_length("a key", &written)?;
        let key = normalize(&written);
        if !self.known.contains(&key.as_str()) && !(self.is_extra)(&key) {
            return Err(D::Error::unknown_field(&excerpt(&written), self.known));
        }
        if self.seen.contains(&key) {
            return Err(D::Error::custom(format_args!("`{}` is set twice", excerpt(&key))));
        }
        self.seen.push(key.clone());
        check_count("the table", self.seen.len(), MAX_KEYS)?;
        Ok(key)
    }
}

/// Reads a whole document, or a field of the user's own struct.
pub(super) fn root<'de, T: Setting, D: Deserializer<'de>>(
    name: &str,
    deserializer: D,
    empty: impl FnOnce() -> Option<T>,
) -> Result<T, D::Error> {
    let allowed: &dyn Expected = &T::ALLOWED;
    let value = Named::new(name).deserialize(deserializer)?;
    value.or_else(empty).ok_or_else(|| D::Error::invalid_type(Unexpected::Unit, allowed))
}

/// Defines a table whose keys are all optional. `extra` accepts more keys, and lists those found.
macro_rules! table {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty,)*
        }
        $(extra $extra:ident: $is_extra:expr;)?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq)]
        #[non_exhaustive]
        $vis struct $name {
            $($(#[$field_meta])* $field_vis $field: Option<$type>,)*
            $($extra: Vec<String>,)?
        }

        impl $crate::config::read::Setting for $name {
            const ALLOWED: &'static str = "a table of settings";

            fn from_table<'de, A: serde::de::MapAccess<'de>>(_: &str, mut table: A) -> Result<Self, A::Error> {
                use $crate::config::read::{Key, Named};

                let (mut config, seen) = (Self::default(), &mut Vec::new());
                let known = &[$(stringify!($field)),*];
                let is_extra = [$($is_extra,)? |_: &str| false][0];
                while let Some(key) = table.next_key_seed(Key { known, is_extra, seen })? {
                    match key.as_str() {
                        $(stringify!($field) => config.$field = table.next_value_seed(Named::new(&key))?,)*
                        _ => {
                            table.next_value::<serde::de::IgnoredAny>()?;
                            $(config.$extra.push(key);)?
                        }
                    }
                }
                Ok(config)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::config::read::root("the config", deserializer, || Some(Self::default()))
            }
        }
    };
}
pub(super) use table;
