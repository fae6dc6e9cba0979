//! Compares one replica with its primary once, by the same rules as a running pool.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::{Fallback, ReplicaRules, Replicated, monitor::in_time, pace::BRISK, router::Router};

/// Returns why the replica would be left out, unless it comes into service within `patience`.
pub async fn compare<C: Replicated>(
    primary: &mut C::Connection,
    replica: &mut C::Connection,
    rules: ReplicaRules,
    patience: Duration,
) -> Result<(), (Fallback, String)> {
    let (mut router, mut memory, started) = (Router::new(rules), C::Memory::default(), Instant::now());
    router.handle_rules(rules, 1, started);
    loop {
        let began = Instant::now();
        router.handle_primary(in_time(C::read_primary(primary, &mut memory)).await.map_err(|error| error.text), began);
        let now = Instant::now();
        let trouble = router.replicas().iter().find_map(|standing| router.trouble(standing, now));
        let Some((reason, text)) = trouble else { return Ok(()) };
        let may_pass = matches!(reason, Fallback::Lag | Fallback::Unchecked) && router.primary_error().is_none();
        if !may_pass || now > started + patience {
            return Err((reason, text.to_owned()));
        }
        let reading = in_time(C::read_replica(replica)).await.map_err(|error| (Fallback::Unreachable, error.text))?;
        router.handle_replica(0, reading, Instant::now());
        sleep(BRISK).await;
    }
}
