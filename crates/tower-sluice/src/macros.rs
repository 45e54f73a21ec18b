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
macro_rules! debug_fields {
    ($name:ident $(<$($param:ident $(: $bound:path)?),*>)? { $($field:ident),* }) => {
        impl $(<$($param $(: $bound)?),*>)? std::fmt::Debug for $name $(<$($param),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name))
                    $(.field(stringify!($field), &self.$field))*
                    .finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use debug_fields;
