//! The reasons for answering in the runtime's place, as the log and the metrics name them.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    NoSuchContainer,
    Netns,
    LostAddress,
    Stopped,
    Hung,
    HungUnanswered,
}

impl Reason {
    /// The metric's label, and the log's message.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::NoSuchContainer => (
                "no_such_container",
                "the runtime has no such container, under another code",
            ),
            Self::Netns => ("netns", "the status fails on the network namespace"),
            Self::LostAddress => (
                "lost_address",
                "Docker's shim could not read an address that the pod still has",
            ),
            Self::Stopped => (
                "stopped",
                "the sandbox is stopped, so Docker's shim is not asked again",
            ),
            Self::Hung => (
                "hung",
                "the status hangs, and the runtime's list agrees with its last answer",
            ),
            Self::HungUnanswered => (
                "hung_unanswered",
                "the status hangs, and no earlier answer is known to hold",
            ),
        }
    }
}
