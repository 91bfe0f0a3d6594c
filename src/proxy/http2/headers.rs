//! A call's headers or trailers, pseudo-headers included, in their order.

use std::fmt;

use crate::model::printable;

/// They are kept as HPACK literals that refer to no table, so any connection can send them as they are.
#[derive(Clone, Default, PartialEq)]
pub struct Headers(Vec<u8>);

impl Headers {
    /// Room for those of a usual call.
    pub(super) fn with_room() -> Self {
        Self(Vec::with_capacity(320))
    }

    pub fn push(&mut self, name: &[u8], value: &[u8]) {
        self.0.push(0);
        for text in [name, value] {
            put_length(text.len(), &mut self.0);
            self.0.extend_from_slice(text);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            rest.split_off_first()?;
            Some((take_string(&mut rest)?, take_string(&mut rest)?))
        })
    }

    /// The first of that name.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.iter().find(|(each, _)| *each == name.as_bytes()).map(|(_, value)| value)
    }

    /// A copy in which each header of that name has this value, or is left out.
    pub fn replacing(&self, name: &str, value: Option<&[u8]>) -> Self {
        let replace = |(each, old)| Some((each, if each == name.as_bytes() { value? } else { old }));
        self.iter().filter_map(replace).collect()
    }

    pub(super) fn block(&self) -> &[u8] {
        &self.0
    }
}

impl<N: AsRef<[u8]>, V: AsRef<[u8]>> FromIterator<(N, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(fields: I) -> Self {
        let mut headers = Self::with_room();
        for (name, value) in fields {
            headers.push(name.as_ref(), value.as_ref());
        }
        headers
    }
}

/// Only the names, since a value may be a secret.
impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|(name, _)| printable(name))).finish()
    }
}

fn put_length(length: usize, to: &mut Vec<u8>) {
    let Some(mut rest) = length.checked_sub(0x7f) else { return to.push(length as u8) };
    to.push(0x7f);
    while rest >= 0x80 {
        to.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    to.push(rest as u8);
}

/// HPACK's integer, which begins in the bits of `mask`. None if it is cut short or longer than five bytes.
#[inline]
pub(super) fn take_integer(bytes: &mut &[u8], mask: u8) -> Option<usize> {
    let mut value = usize::from(bytes.split_off_first()? & mask);
    if value < mask.into() {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = bytes.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

#[inline]
pub(super) fn take_string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_integer(bytes, 0x7f)?;
    bytes.split_off(..length)
}
