//! Notices when a task dies that a pool cannot work without.

use tokio_util::sync::CancellationToken;

/// Clones watch over the same pooler.
#[derive(Debug, Clone, Default)]
pub struct Supervisor {
    failed: CancellationToken,
}

struct Guard(Supervisor);

impl Drop for Guard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.failed.cancel();
        }
    }
}

impl Supervisor {
    /// A task that is aborted or returns has not failed. One that panics has.
    pub fn watch<F: Future>(&self, task: F) -> impl Future<Output = F::Output> + use<F> {
        let supervisor = self.clone();
        async move {
            let _guard = Guard(supervisor);
            task.await
        }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> tokio::task::JoinHandle<()> {
        tokio::spawn(self.watch(task))
    }

    pub fn has_failed(&self) -> bool {
        self.failed.is_cancelled()
    }

    pub async fn failure(&self) {
        self.failed.cancelled().await;
    }
}
