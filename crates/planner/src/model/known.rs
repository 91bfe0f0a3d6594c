//! A fact, or the reason why the janitor could not find it out.

use std::fmt::Display;

use serde::Serialize;

/// Safety rule 11. It has no default value to fall back on, so a read that failed or was skipped can never pass for
/// "none", "empty" or "dead".
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub enum Known<T> {
    Is(T),
    #[default]
    NotRead,
    /// With the error, which names what was read.
    Failed(String),
}

impl<T> Known<T> {
    pub fn get(&self) -> Option<&T> {
        if let Self::Is(fact) = self {
            Some(fact)
        } else {
            None
        }
    }

    #[cfg(test)]
    pub fn get_mut(&mut self) -> Option<&mut T> {
        if let Self::Is(fact) = self {
            Some(fact)
        } else {
            None
        }
    }

    pub fn failure(&self) -> Option<&str> {
        if let Self::Failed(error) = self {
            Some(error)
        } else {
            None
        }
    }
}

impl<T, E: Display> From<Result<T, E>> for Known<T> {
    fn from(read: Result<T, E>) -> Self {
        read.map_or_else(|error| Self::Failed(error.to_string()), Self::Is)
    }
}
