use tokio::{sync::watch, time::Instant};

/// Whether this replica may write.
#[derive(Clone)]
pub(crate) enum Leadership {
    /// There is no leader election.
    Always,
    /// Our own election: until when this replica may write, or `None` on a standby.
    Elected(watch::Receiver<Option<Instant>>),
    /// The embedder's signal, for as long as it keeps the sender.
    External(watch::Receiver<bool>),
    Never,
}

impl Leadership {
    /// Reads the clock on every call, so that it is correct even in a process that has just been resumed.
    pub(crate) fn is_leader(&self) -> bool {
        match self {
            Self::Always => true,
            Self::Elected(deadline) => deadline.borrow().is_some_and(|deadline| Instant::now() < deadline),
            Self::External(signal) => signal.has_changed().is_ok() && *signal.borrow(),
            Self::Never => false,
        }
    }

    pub(crate) async fn wait_for_change(&mut self) {
        let result = match self {
            Self::Elected(deadline) => deadline.changed().await,
            Self::External(signal) => signal.changed().await,
            Self::Always | Self::Never => std::future::pending().await,
        };
        if result.is_err() {
            *self = Self::Never;
        }
    }
}
