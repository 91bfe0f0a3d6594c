//! What the agent's probes go by: whether its guard and its sweeps work.

use std::time::Duration;

use tokio::time::Instant;

/// Longer than a sweep that waits out each of its deadlines.
const CONTROLLER_HANGS_AFTER: Duration = Duration::from_secs(10 * 60);

/// The state of the gate that holds the kubelet's deletes.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Guard {
    #[default]
    Starting,
    On,
    /// By the mode or by `repairs.park`.
    SwitchedOff,
    /// The kernel has no permission events, and the proxy parks at each stop, as is advised there.
    AtStopsOnly,
    Failed(String),
}

#[derive(Debug, Default)]
pub struct Health {
    pub guard: Guard,
    /// The gate knows the kubelet by its name, so it holds none that was not found.
    pub lacks_a_kubelet: bool,
    /// When the last sweep ended, and why it could not repair.
    last_sweep: Option<(Instant, Result<(), String>)>,
}

impl Health {
    pub fn swept(&mut self, outcome: Result<(), String>) {
        self.last_sweep = Some((Instant::now(), outcome));
    }

    /// Only a restart helps a controller that hangs. None helps a runtime or an API server that is down.
    pub fn live(&self) -> Result<(), String> {
        match self.last_sweep {
            Some((ended, _)) if ended.elapsed() > CONTROLLER_HANGS_AFTER => {
                Err("its sweeps have stopped".into())
            }
            _ => Ok(()),
        }
    }

    pub fn ready(&self) -> Result<(), String> {
        match &self.guard {
            Guard::Starting => return Err("its guard is starting".into()),
            Guard::Failed(why) => return Err(format!("its guard is off: {why}")),
            Guard::On | Guard::SwitchedOff | Guard::AtStopsOnly => {}
        }
        if self.lacks_a_kubelet {
            return Err(
                "no kubelet was found: none of root's processes is kubelet, kubelite or k3s".into(),
            );
        }
        self.live()?;
        let (_, outcome) = self.last_sweep.as_ref().ok_or("it has not swept yet")?;
        outcome
            .clone()
            .map_err(|why| format!("it cannot sweep: {why}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_is_ready_only_while_the_guard_and_the_sweeps_work() {
        let mut health = Health::default();
        health.swept(Ok(()));
        assert!(health.ready().is_err());
        health.guard = Guard::On;
        assert_eq!(health.ready(), Ok(()));
        health.swept(Err("no runtime".into()));
        assert_eq!(health.ready(), Err("it cannot sweep: no runtime".into()));
        assert_eq!(health.live(), Ok(()));
        health.swept(Ok(()));
        tokio::time::advance(CONTROLLER_HANGS_AFTER * 2).await;
        assert!(health.live().is_err() && health.ready().is_err());
    }
}
