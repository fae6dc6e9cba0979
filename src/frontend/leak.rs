//! Logs when a client becomes a suspected leak, and when it stops being one.

use std::time::Duration;

use tracing::{info, warn};

use crate::pool::{Activity, Borrower};

/// Mirrors [`Borrower::leak`], so that a query need not take that lock.
#[derive(Default)]
pub struct LeakWatch {
    is_suspected: bool,
}

impl LeakWatch {
    /// Does nothing if the client is already suspected. `statement` must have no literals, since it is logged.
    pub fn suspect(&mut self, pool: &str, client: &Borrower, activity: &Activity, backend_pid: i32, statement: &str) {
        if std::mem::replace(&mut self.is_suspected, true) {
            return;
        }
        let seconds = |span: Duration| span.as_millis() as f64 / 1000.0;
        let application_name = client.application_name.lock().clone();
        warn!(
            pool,
            client = client.id,
            address = %client.identity.peer,
            user = &*client.identity.user,
            application_name = &*application_name,
            backend_pid,
            held_seconds = seconds(activity.transaction.unwrap_or_default()),
            idle_seconds = seconds(activity.lasted),
            statement,
            "suspected leak"
        );
        *client.leak.lock() = Some(statement.into());
    }

    #[inline]
    pub fn clear(&mut self, pool: &str, client: &Borrower) {
        if std::mem::take(&mut self.is_suspected) {
            report_end(pool, client);
        }
    }
}

#[cold]
fn report_end(pool: &str, client: &Borrower) {
    *client.leak.lock() = None;
    info!(pool, client = client.id, address = %client.identity.peer, "suspected leak ended");
}
