//! Decides when to log in to Vault, and when to renew and revoke tokens. It does no I/O and reads no clock.

use std::time::{Duration, Instant};

use slotmap::{SlotMap, new_key_type};

use super::lifetime::{Lifetime, TtlStatus, VAULT_RETRY};
use crate::clock::{Backoff, before, earlier, next_after};

/// How often a token that the operator supplies is read again.
const REREAD_INTERVAL: Duration = Duration::from_secs(2);
/// Spaces out the logins that follow a 403, because a wrong policy must not turn every 403 into a login.
const DENIAL_BACKOFF: Backoff = Backoff::new(Duration::from_secs(4), Duration::from_secs(300));
/// Vault counts in whole seconds, so a token's end can seem to move by this much.
const MAX_ROUNDING: Duration = Duration::from_secs(1);
/// The back-off for denials starts over after this long without one.
const DENIAL_RESET_TIMEOUT: Duration = Duration::from_secs(600);

new_key_type! { pub struct TokenId; }

/// What [`Tokens`] asks the Vault session to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TokenAction {
    /// Log in, and then call `handle_login` or `handle_login_failed`.
    Login,
    /// Renew the token for this long, and then call `handle_status`.
    Renew(TokenId, Duration),
    /// Find out whether the token still exists, and then call `handle_status`.
    Verify(TokenId),
    /// Drop a token that is still valid and no longer needed. Revoke it if it is ours to revoke.
    Retire(TokenId),
    /// Drop a token that has expired or was revoked.
    Forget(TokenId),
}

/// What a lease needs to know about the token that it will end with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TokenStatus {
    pub id: TokenId,
    /// This is `None` for a token that never expires.
    pub lifetime: Option<Lifetime>,
    pub is_revoked: bool,
    pub is_newest: bool,
    /// This token's leases should be replaced by leases of a newer token.
    pub is_outgoing: bool,
    /// When a login is planned to replace the token. A token that the operator supplies has no such plan.
    pub replaced_at: Option<Instant>,
}

#[derive(Debug)]
struct TrackedToken {
    lifetime: Option<Lifetime>,
    is_revoked: bool,
    /// An error suggested that the token is gone, so it is to be verified.
    needs_verification: bool,
    /// How many requests and leases use the token.
    holders: usize,
    /// When the renewal or verification that is in flight was sent.
    sent_at: Option<Instant>,
    /// When to renew a supplied token that seems to be at its maximum TTL. Its period may only have been shortened.
    retry_final_at: Option<Instant>,
    retry: Backoff,
}

impl TrackedToken {
    fn is_alive(&self, now: Instant) -> bool {
        !self.is_revoked && self.lifetime.as_ref().is_none_or(|lifetime| now < lifetime.ends_at)
    }

    fn renew_at(&self) -> Option<Instant> {
        self.lifetime.as_ref()?.renew_at().or(self.retry_final_at)
    }

    /// Returns when the token will be replaced if its renewals go on working.
    fn planned_replacement(&self) -> Option<Instant> {
        let lifetime = self.lifetime.as_ref()?;
        if lifetime.is_final { self.replace_at() } else { Some(lifetime.rotation(None)?.begins_at) }
    }

    /// Returns when to log in again. That is before the half-way point at which leases want a successor, so that
    /// the successors get a fresh token. It is also before half of the token's whole life, which bounds its leases'.
    fn replace_at(&self) -> Option<Instant> {
        let lifetime = self.lifetime.as_ref()?;
        let by_age = lifetime.rotation(None).map(|rotation| rotation.begins_at);
        earlier(Some(before(lifetime.ends_at, lifetime.ttl * 3 / 5)), by_age)
    }

    fn is_due_for_replacement(&self, now: Instant) -> bool {
        self.replace_at().is_some_and(|at| at <= now)
    }
}

/// The process's Vault tokens: the newest, and older ones that leases still depend on.
///
/// Feed it with `handle_*`, call [`poll_action`](Self::poll_action) until it returns `None`, and then sleep until
/// [`next_wake`](Self::next_wake). Each [`TokenAction`] says which call must follow it.
#[derive(Debug)]
pub struct Tokens {
    /// The operator supplies the token, so a login only reads it.
    is_supplied: bool,
    tokens: SlotMap<TokenId, TrackedToken>,
    newest: Option<TokenId>,
    login_began: Option<Instant>,
    login_retry: Backoff,
    reread_at: Option<Instant>,
    /// A 403 calls for a new login, which has not ended yet.
    is_denied: bool,
    denial_backoff: Backoff,
    is_stopping: bool,
    rng: fastrand::Rng,
}

impl Tokens {
    pub fn new(is_supplied: bool, rng: fastrand::Rng) -> Self {
        Self {
            is_supplied,
            tokens: SlotMap::with_key(),
            newest: None,
            login_began: None,
            login_retry: VAULT_RETRY,
            reread_at: None,
            is_denied: false,
            denial_backoff: DENIAL_BACKOFF,
            is_stopping: false,
            rng,
        }
    }

    /// Takes the token for a new request. It is kept until [`handle_release`](Self::handle_release).
    pub fn hold_newest(&mut self, now: Instant) -> Option<TokenId> {
        let id = self.newest?;
        self.tokens.get_mut(id).filter(|token| token.is_alive(now))?.holders += 1;
        Some(id)
    }

    pub fn handle_release(&mut self, id: TokenId) {
        if let Some(token) = self.tokens.get_mut(id) {
            token.holders -= 1;
        }
    }

    pub fn handle_login(&mut self, mut lifetime: Option<Lifetime>, now: Instant) -> TokenId {
        // A supplied token cannot be replaced early, so there is no reason to stretch it for a moment.
        lifetime.iter_mut().filter(|_| self.is_supplied).for_each(Lifetime::never_ask_for_maximum);
        let token = TrackedToken {
            lifetime,
            is_revoked: false,
            needs_verification: false,
            holders: 0,
            sent_at: None,
            retry_final_at: None,
            retry: VAULT_RETRY,
        };
        let is_already_due = token.is_due_for_replacement(now);
        let id = self.tokens.insert(token);
        self.newest = Some(id);
        self.handle_login_failed(now);
        if !is_already_due {
            self.login_retry.reset();
        }
        id
    }

    /// Ends a login that gave no new token. That includes one that found the supplied token unchanged.
    pub fn handle_login_failed(&mut self, now: Instant) {
        let began = self.login_began.take().unwrap_or(now);
        self.login_retry.fail(began, &mut self.rng);
        self.is_denied = false;
        self.reread_at = self.is_supplied.then_some(now + REREAD_INTERVAL);
    }

    /// Has the token verified, because it may be gone.
    pub fn request_verification(&mut self, id: TokenId) {
        if let Some(token) = self.tokens.get_mut(id) {
            token.needs_verification = true;
        }
    }

    /// A read got 403: the token may be gone, or its role may have been given other policies.
    pub fn handle_denied(&mut self, id: TokenId, now: Instant) {
        self.request_verification(id);
        if self.denial_backoff.retry_at().is_some_and(|at| at + DENIAL_RESET_TIMEOUT < now) {
            self.denial_backoff.reset();
        }
        if self.newest == Some(id) && self.denial_backoff.allows(now) {
            self.denial_backoff.fail(now, &mut self.rng);
            self.is_denied = true;
            self.login_retry.reset();
        }
    }

    pub fn handle_status(&mut self, action: TokenAction, status: TtlStatus) {
        let (TokenAction::Renew(id, _) | TokenAction::Verify(id)) = action else { return };
        let Some(token) = self.tokens.get_mut(id) else { return };
        let Some(sent_at) = token.sent_at.take() else { return };
        if let (TokenAction::Renew(_, increment), Some(lifetime)) = (action, &mut token.lifetime) {
            if let TtlStatus::Remaining(granted) = status
                && lifetime.is_final
                && lifetime.ends_at + MAX_ROUNDING < sent_at + granted
            {
                lifetime.ttl = granted;
            }
            lifetime.handle_renewal(increment, sent_at, status);
        }
        if status == TtlStatus::Unavailable {
            return token.retry.fail(sent_at, &mut self.rng);
        }
        token.retry.reset();
        token.needs_verification = false;
        match (status, action) {
            (TtlStatus::Gone, ..) => {
                token.is_revoked = true;
                self.login_retry.reset();
            }
            (TtlStatus::Remaining(granted), TokenAction::Renew(..)) => {
                token.retry_final_at = (self.is_supplied && granted > MAX_ROUNDING).then(|| sent_at + granted / 3);
            }
            (TtlStatus::Declined, TokenAction::Renew(..)) => {
                (token.retry_final_at, token.needs_verification) = (None, true)
            }
            _ => {}
        }
    }

    pub fn handle_stop(&mut self) {
        self.is_stopping = true;
    }

    pub fn poll_action(&mut self, now: Instant) -> Option<TokenAction> {
        let in_service = self.newest.filter(|_| !self.is_stopping);
        let unused = self.tokens.iter().find(|(id, token)| token.holders == 0 && Some(*id) != in_service);
        if let Some((id, token)) = unused {
            let action = if token.is_alive(now) { TokenAction::Retire(id) } else { TokenAction::Forget(id) };
            self.tokens.remove(id);
            return Some(action);
        }
        for (id, token) in &mut self.tokens {
            if token.sent_at.is_some() || !token.retry.allows(now) || !token.is_alive(now) {
                continue;
            }
            let action = match &token.lifetime {
                // A renewal comes first. Otherwise a stream of 403s would have the token verified until it expired.
                Some(lifetime) if lifetime.is_new() || token.renew_at().is_some_and(|at| at <= now) => {
                    TokenAction::Renew(id, lifetime.increment())
                }
                _ if token.needs_verification => TokenAction::Verify(id),
                _ => continue,
            };
            token.sent_at = Some(now);
            return Some(action);
        }
        let may_log_in = !self.is_stopping && self.login_began.is_none() && self.login_retry.allows(now);
        (may_log_in && self.wants_login(now)).then(|| {
            self.login_began = Some(now);
            TokenAction::Login
        })
    }

    fn wants_login(&self, now: Instant) -> bool {
        let Some(token) = self.newest.and_then(|id| self.tokens.get(id)) else { return true };
        let is_due = token.sent_at.is_none() && token.is_due_for_replacement(now);
        self.is_denied || is_due || !token.is_alive(now) || self.reread_at.is_some_and(|at| at <= now)
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let of_tokens = self.tokens.values().flat_map(|token| {
            let ends_at = token.lifetime.as_ref().map(|lifetime| lifetime.ends_at);
            [token.renew_at(), token.replace_at(), token.retry.retry_at(), ends_at]
        });
        next_after(now, of_tokens.chain([self.login_retry.retry_at(), self.reread_at]))
    }

    /// Whether a 403 is still being investigated, so that asking again now would be too early.
    pub fn is_investigating(&self, now: Instant) -> bool {
        let newest = self.newest.and_then(|id| self.tokens.get(id));
        self.is_denied
            || self.login_began.is_some()
            || newest.is_some_and(|token| token.needs_verification && token.is_alive(now))
    }

    pub fn is_finished(&self) -> bool {
        self.is_stopping && self.tokens.is_empty() && self.login_began.is_none()
    }

    pub fn status(&self, id: TokenId, now: Instant) -> Option<TokenStatus> {
        let token = self.tokens.get(id)?;
        let is_newest = self.newest == Some(id);
        let is_final = token.lifetime.as_ref().is_some_and(|lifetime| lifetime.is_final);
        // A login after a 403 can come long before the old token's time is up. Its leases have no need to move yet.
        let is_outgoing = !is_newest && (self.is_supplied || is_final && token.is_due_for_replacement(now));
        let (lifetime, replaced_at) =
            (token.lifetime.clone(), token.planned_replacement().filter(|_| !self.is_supplied));
        Some(TokenStatus { id, lifetime, is_revoked: token.is_revoked, is_newest, is_outgoing, replaced_at })
    }

    pub fn statuses(&self, now: Instant) -> Vec<TokenStatus> {
        self.tokens.keys().filter_map(|id| self.status(id, now)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_supplied_token_whose_period_is_cut_takes_on_the_new_period() {
        for seed in 0..100 {
            let (mut rng, mut now) = (fastrand::Rng::with_seed(seed), Instant::now());
            let period = SECOND * rng.u32(6..600);
            let first = period + SECOND * rng.u32(1..600);
            let mut tokens = Tokens::new(true, rng);
            let id = tokens.handle_login(Some(Lifetime::new(first, now + first, true)), now);
            let end = now + first * 3;
            while now < end {
                match tokens.poll_action(now) {
                    Some(TokenAction::Login) => tokens.handle_login_failed(now),
                    Some(action) => tokens.handle_status(action, TtlStatus::Remaining(period)),
                    None => now = tokens.next_wake(now).unwrap(),
                }
                assert!(tokens.tokens[id].is_alive(now), "seed {seed}");
            }
            let lifetime = tokens.status(id, now).unwrap().lifetime.unwrap();
            assert_eq!((lifetime.ttl, lifetime.is_final), (period, false), "seed {seed}");
        }
    }

    #[test]
    fn a_final_token_that_a_denial_replaced_keeps_its_leases_until_its_own_time() {
        let (mut tokens, start) = (Tokens::new(false, fastrand::Rng::with_seed(0)), Instant::now());
        let ttl = 1000 * SECOND;
        let old = tokens.handle_login(Some(Lifetime::new(ttl, start + ttl, true)), start);
        tokens.hold_newest(start);
        // Vault's default TTL is also its maximum, so the first renewal may be cut short by a second.
        let renewal = tokens.poll_action(start).unwrap();
        tokens.handle_status(renewal, TtlStatus::Remaining(ttl - SECOND));
        let planned = tokens.status(old, start).unwrap().replaced_at.unwrap();

        tokens.handle_denied(old, start);
        tokens.handle_login(None, start);
        assert_eq!(tokens.next_wake(start + 10 * SECOND), Some(planned));
        let is_outgoing = |at| tokens.status(old, at).unwrap().is_outgoing;
        assert_eq!([start, planned - SECOND, planned].map(is_outgoing), [false, false, true]);
    }

    #[test]
    fn verifications_cause_no_login_and_do_not_delay_a_renewal() {
        let (mut tokens, start) = (Tokens::new(false, fastrand::Rng::with_seed(0)), Instant::now());
        let ttl = 30 * SECOND;
        let id = tokens.handle_login(Some(Lifetime::new(ttl, start + ttl, true)), start);
        for second in 0..100 {
            tokens.request_verification(id);
            let increment = if second == 0 { super::super::lifetime::BEYOND_ANY_MAXIMUM } else { ttl };
            let expected = if second % 10 == 0 { TokenAction::Renew(id, increment) } else { TokenAction::Verify(id) };
            let now = start + SECOND * second;
            assert_eq!([tokens.poll_action(now), tokens.poll_action(now)], [Some(expected), None]);
            tokens.handle_status(expected, TtlStatus::Remaining(ttl));
        }
    }
}
