//! Tells the API server's errors apart, and shortens them for a message.

use planner::model::printable;

use http::StatusCode;

fn code(error: &kube::Error) -> Option<StatusCode> {
    if let kube::Error::Api(status) = error {
        StatusCode::from_u16(status.code).ok()
    } else {
        None
    }
}

/// The object exists already, or has changed since it was read.
pub fn is_conflict(error: &kube::Error) -> bool {
    code(error) == Some(StatusCode::CONFLICT)
}

/// The same request would fail again.
pub fn is_refusal(error: &kube::Error) -> bool {
    code(error)
        .is_some_and(|code| code < StatusCode::CONFLICT || code == StatusCode::UNPROCESSABLE_ENTITY)
}

pub fn unless_gone<T>(outcome: kube::Result<T>) -> anyhow::Result<()> {
    match outcome {
        Err(error) if code(&error) == Some(StatusCode::NOT_FOUND) => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}

/// What failed and the root cause. kube's errors repeat their sources.
pub fn brief(error: &anyhow::Error) -> String {
    let cause = match error.downcast_ref() {
        Some(kube::Error::Api(status)) => status.message.clone(),
        _ => error.root_cause().to_string(),
    };
    let has_context = error.chain().count() > 1
        && !error
            .chain()
            .next()
            .is_some_and(|top| top.is::<kube::Error>());
    printable(if has_context {
        format!("{error}: {cause}")
    } else {
        cause
    })
}
