//! Names and paths come from pods, so they are escaped before they reach a log, an event or a terminal.

use std::fmt::{self, Write};
use std::hash::Hasher;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One line of plain text: control characters, direction overrides, invalid bytes and `\` become `\xNN`.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    let escape = |text: &mut String, bytes: &[u8]| {
        for byte in bytes {
            let _ = write!(text, "\\x{byte:02x}");
        }
    };
    for chunk in bytes.as_ref().utf8_chunks() {
        for c in chunk.valid().chars() {
            if c == '\\' || steers_a_terminal(c) {
                escape(&mut text, c.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(c);
            }
        }
        escape(&mut text, chunk.invalid());
    }
    text
}

/// A control character, a line separator or a direction override.
pub fn steers_a_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Operators paste the commands that they are shown, so those never hold a character that a shell would read.
pub fn is_plain_word(word: &str) -> bool {
    !word.starts_with(['-', '~'])
        && word
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-./_~".contains(c))
}

/// Undoes [`printable`].
pub fn unescape(text: &str) -> Vec<u8> {
    let mut parts = text.split("\\x");
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        match part
            .split_at_checked(2)
            .and_then(|(hex, rest)| Some((u8::from_str_radix(hex, 16).ok()?, rest)))
        {
            Some((byte, rest)) => bytes.extend([byte].iter().chain(rest.as_bytes())),
            None => bytes.extend(b"\\x".iter().chain(part.as_bytes())),
        }
    }
    bytes
}

/// A path of any bytes that displays and serializes as [`printable`] text, without loss.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Deref)]
#[deref(forward)]
pub struct NodePath(PathBuf);

impl NodePath {
    #[cfg(unix)]
    pub fn from_printable(text: &str) -> Self {
        use std::os::unix::ffi::OsStringExt;
        std::ffi::OsString::from_vec(unescape(text)).into()
    }

    /// The kubectl plugin also builds for Windows, whose paths are not bytes.
    #[cfg(not(unix))]
    pub fn from_printable(text: &str) -> Self {
        String::from_utf8_lossy(&unescape(text)).into_owned().into()
    }

    pub fn join(&self, tail: impl AsRef<Path>) -> Self {
        let tail = tail.as_ref();
        if tail.as_os_str().is_empty() {
            self.clone()
        } else {
            Self(self.0.join(tail))
        }
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.as_os_str().as_encoded_bytes()
    }

    pub fn has_component(&self, name: &str) -> bool {
        self.0.iter().any(|part| part == name)
    }
}

impl AsRef<Path> for NodePath {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

impl<T: Into<PathBuf>> From<T> for NodePath {
    fn from(path: T) -> Self {
        Self(path.into())
    }
}

impl fmt::Display for NodePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&printable(self.bytes()))
    }
}

impl Serialize for NodePath {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for NodePath {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(Self::from_printable(&String::deserialize(from)?))
    }
}

/// A short name for some bytes that is the same in every version (FNV-1a). It is no defence against forgery.
pub fn fingerprint(bytes: &[u8]) -> String {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(bytes);
    format!("{:016x}", hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fingerprints_match_the_published_vector() {
        assert_eq!(fingerprint(b"foobar"), "85944171f73967e8");
    }

    #[test]
    fn a_name_cannot_steer_a_terminal_or_forge_a_line() {
        assert_eq!(printable(b"a b\n\x1b[2J\xff\\"), r"a b\x0a\x1b[2J\xff\x5c");
        assert_eq!(printable("é\u{202e}"), r"é\xe2\x80\xae");
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config::with_cases(256))]

        #[test]
        fn escaping_loses_nothing(bytes: Vec<u8>, text: String) {
            for bytes in [bytes, text.into_bytes()] {
                assert_eq!(unescape(&printable(&bytes)), bytes);
                assert!(!printable(&bytes).contains(char::is_control));
            }
        }
    }
}
