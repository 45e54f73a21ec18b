//! Boilerplate that the three layers share.

/// tower's usual accessors for `self.inner`, of type `S`.
macro_rules! inner_accessors {
    () => {
        /// Borrows the wrapped service.
        pub fn get_ref(&self) -> &S {
            &self.inner
        }

        /// Borrows the wrapped service mutably.
        pub fn get_mut(&mut self) -> &mut S {
            &mut self.inner
        }

        /// Unwraps the wrapped service.
        pub fn into_inner(self) -> S {
            self.inner
        }
    };
}
pub(crate) use inner_accessors;

/// Implements `Debug` with only the given fields, because the others may be closures or futures.
///
/// `label: |it| value` prints a value that is computed from `self`. It must take no lock, since a
/// layer may be printed under its own, and must show no key, since keys may be secrets.
macro_rules! debug_fields {
    (@value $self:ident $field:ident) => { $self.$field };
    (@value $self:ident $field:ident $it:ident $value:expr) => {{
        let $it = $self;
        $value
    }};
    (
        $name:ident $(<$($param:ident $(: $bound:path)?),*>)?
        { $($field:ident $(: |$it:ident| $value:expr)?),* $(,)? }
    ) => {
        impl $(<$($param $(: $bound)?),*>)? std::fmt::Debug for $name $(<$($param),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name))
                    $(.field(
                        stringify!($field),
                        &crate::macros::debug_fields!(@value self $field $($it $value)?),
                    ))*
                    .finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use debug_fields;
