//! Keeps a text within what the API takes.

/// The middle goes, since the end names the holder and says what to do.
pub fn shortened(message: &str, longest: usize) -> String {
    if message.len() <= longest {
        return message.into();
    }
    let keep = (longest - " … ".len()) / 2;
    let head = (0..=keep)
        .rev()
        .find_map(|end| message.get(..end))
        .unwrap_or_default();
    let tail = (message.len() - keep..)
        .find_map(|start| message.get(start..))
        .unwrap_or_default();
    format!("{head} … {tail}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_keeps_its_start_and_its_advice() {
        let message = shortened(
            &format!("The mount at /{} is busy. Stop PID 7.", "é".repeat(3000)),
            1024,
        );
        assert!(
            message.len() <= 1024
                && message.starts_with("The mount")
                && message.ends_with("Stop PID 7.")
        );
    }
}
