//! How much the tests do, from the environment.

use std::env;

fn number(variable: &str) -> Option<u64> {
    let text = env::var(variable).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{variable} must be a whole number, not {text:?}")),
    )
}

pub fn is_full() -> bool {
    number("CRI_JANITOR_SOAK_FULL").is_some_and(|flag| flag != 0)
}

pub fn short_or_full<T>(short: T, full: T) -> T {
    if is_full() { full } else { short }
}

pub fn lifecycles() -> u64 {
    number("CRI_JANITOR_SOAK_PODS").unwrap_or(short_or_full(12, 1000))
}

pub fn seed() -> u64 {
    number("CRI_JANITOR_SOAK_SEED").unwrap_or(1)
}
