//! When to log in to Vault, and when to renew and revoke tokens. Pure: no I/O and no clock.

use std::time::{Duration, Instant};

use slotmap::{SlotMap, new_key_type};

use super::lifetime::{Answer, Lifetime, VAULT_RETRY};
use crate::clock::{Backoff, before, next_after};

/// How often a token that the operator supplies is read again.
const REREAD_INTERVAL: Duration = Duration::from_secs(2);
/// A wrong policy must not turn every 403 into a login.
const DENIAL_LOGINS: Backoff = Backoff::new(Duration::from_secs(4), Duration::from_secs(300));
/// Vault counts in whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);
const DENIALS_FORGOTTEN_AFTER: Duration = Duration::from_secs(600);

new_key_type! { pub struct TokenId; }

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Login,
    Renew(TokenId, Duration),
    /// Find out whether the token still exists.
    Verify(TokenId),
    /// The token is no longer tracked. Revoke it if it is ours to revoke.
    Discard {
        id: TokenId,
        alive: bool,
    },
}

/// What a lease needs to know of the token that it will die with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TokenStanding {
    pub id: TokenId,
    pub life: Option<Lifetime>,
    pub revoked: bool,
    pub newest: bool,
    /// A newer token should take over this one's leases.
    pub outgoing: bool,
}

#[derive(Debug)]
struct Token {
    life: Option<Lifetime>,
    revoked: bool,
    doubted: bool,
    holders: usize,
    asked_at: Option<Instant>,
    /// When to renew a supplied token that seems to be at its maximum. Its period may only have been cut.
    retry_final_at: Option<Instant>,
    retry: Backoff,
}

impl Token {
    fn is_alive(&self, now: Instant) -> bool {
        !self.revoked && self.life.as_ref().is_none_or(|life| now < life.ends_at)
    }

    fn renew_at(&self) -> Option<Instant> {
        self.life.as_ref()?.renew_at().or(self.retry_final_at)
    }

    /// Ahead of the half-way point at which leases want a successor, so that they get a fresh token.
    fn replace_at(&self) -> Option<Instant> {
        self.life.as_ref().map(|life| before(life.ends_at, life.ttl * 3 / 5))
    }
}

/// The process's Vault tokens: the newest, and older ones that leases still depend on.
///
/// Feed it with `handle_*`, call [`poll_action`](Self::poll_action) until it gives `None`, then sleep
/// until [`next_wake`](Self::next_wake). Every action but `Discard` must be answered.
#[derive(Debug)]
pub struct Tokens {
    /// The operator supplies the token, so a login only reads it.
    supplied: bool,
    tokens: SlotMap<TokenId, Token>,
    newest: Option<TokenId>,
    login_began: Option<Instant>,
    login_retry: Backoff,
    reread_at: Option<Instant>,
    denied: bool,
    denial_logins: Backoff,
    stopping: bool,
    rng: fastrand::Rng,
}

impl Tokens {
    pub fn new(supplied: bool, rng: fastrand::Rng) -> Self {
        Self {
            supplied,
            tokens: SlotMap::with_key(),
            newest: None,
            login_began: None,
            login_retry: VAULT_RETRY,
            reread_at: None,
            denied: false,
            denial_logins: DENIAL_LOGINS,
            stopping: false,
            rng,
        }
    }

    /// The token for new requests. It is kept until [`handle_release`](Self::handle_release).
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

    pub fn handle_login(&mut self, life: Option<Lifetime>, now: Instant) -> TokenId {
        let token = Token {
            life,
            revoked: false,
            doubted: false,
            holders: 0,
            asked_at: None,
            retry_final_at: None,
            retry: VAULT_RETRY,
        };
        let born_old = token.replace_at().is_some_and(|at| at <= now);
        let id = self.tokens.insert(token);
        self.newest = Some(id);
        self.handle_login_failed(now);
        if !born_old {
            self.login_retry.reset();
        }
        id
    }

    /// Also for a login that found the supplied token unchanged.
    pub fn handle_login_failed(&mut self, now: Instant) {
        let began = self.login_began.take().unwrap_or(now);
        self.login_retry.fail(began, &mut self.rng);
        self.denied = false;
        self.reread_at = self.supplied.then_some(now + REREAD_INTERVAL);
    }

    /// The token may be gone, so it is to be verified.
    pub fn handle_doubt(&mut self, id: TokenId) {
        if let Some(token) = self.tokens.get_mut(id) {
            token.doubted = true;
        }
    }

    /// A read got 403: the token may be gone, or its role may have been given other policies.
    pub fn handle_denied(&mut self, id: TokenId, now: Instant) {
        self.handle_doubt(id);
        if self.denial_logins.retry_at().is_some_and(|at| at + DENIALS_FORGOTTEN_AFTER < now) {
            self.denial_logins.reset();
        }
        if self.newest == Some(id) && self.denial_logins.allows(now) {
            self.denial_logins.fail(now, &mut self.rng);
            self.denied = true;
            self.login_retry.reset();
        }
    }

    pub fn handle_answer(&mut self, action: Action, answer: Answer) {
        let (Action::Renew(id, _) | Action::Verify(id)) = action else { return };
        let Some(token) = self.tokens.get_mut(id) else { return };
        let Some(asked_at) = token.asked_at.take() else { return };
        if answer == Answer::Unavailable {
            return token.retry.fail(asked_at, &mut self.rng);
        }
        token.retry.reset();
        token.doubted = false;
        match (answer, action, &mut token.life) {
            (Answer::Gone, ..) => {
                token.revoked = true;
                self.login_retry.reset();
            }
            (Answer::Remaining(granted), Action::Renew(..), Some(life)) => {
                if life.is_final && life.ends_at + ROUNDING < asked_at + granted {
                    life.ttl = granted;
                }
                life.renewed(asked_at, granted);
                token.retry_final_at = (self.supplied && granted > ROUNDING).then(|| asked_at + granted / 3);
            }
            (Answer::Declined, Action::Renew(..), Some(life)) => {
                (life.is_final, token.retry_final_at) = (true, None);
                token.doubted = true;
            }
            _ => {}
        }
    }

    pub fn handle_stop(&mut self) {
        self.stopping = true;
    }

    pub fn poll_action(&mut self, now: Instant) -> Option<Action> {
        let in_service = self.newest.filter(|_| !self.stopping);
        let unused = self.tokens.iter().find(|(id, token)| token.holders == 0 && Some(*id) != in_service);
        if let Some((id, token)) = unused {
            let alive = token.is_alive(now);
            self.tokens.remove(id);
            return Some(Action::Discard { id, alive });
        }
        for (id, token) in &mut self.tokens {
            if token.asked_at.is_some() || !token.retry.allows(now) || !token.is_alive(now) {
                continue;
            }
            let action = match &token.life {
                // First, or a stream of 403s would keep it verified until it ran out.
                Some(life) if token.renew_at().is_some_and(|at| at <= now) => Action::Renew(id, life.ttl),
                _ if token.doubted => Action::Verify(id),
                _ => continue,
            };
            token.asked_at = Some(now);
            return Some(action);
        }
        let may_log_in = !self.stopping && self.login_began.is_none() && self.login_retry.allows(now);
        (may_log_in && self.wants_login(now)).then(|| {
            self.login_began = Some(now);
            Action::Login
        })
    }

    fn wants_login(&self, now: Instant) -> bool {
        let Some(token) = self.newest.and_then(|id| self.tokens.get(id)) else { return true };
        let ageing = token.asked_at.is_none() && token.replace_at().is_some_and(|at| at <= now);
        self.denied || ageing || !token.is_alive(now) || self.reread_at.is_some_and(|at| at <= now)
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let of_tokens = self.tokens.values().flat_map(|token| {
            let ends_at = token.life.as_ref().map(|life| life.ends_at);
            [token.renew_at(), token.replace_at(), token.retry.retry_at(), ends_at]
        });
        next_after(now, of_tokens.chain([self.login_retry.retry_at(), self.reread_at]))
    }

    /// Whether a 403 is still being looked into, so that asking again now would be too early.
    pub fn is_investigating(&self, now: Instant) -> bool {
        let newest = self.newest.and_then(|id| self.tokens.get(id));
        self.denied || self.login_began.is_some() || newest.is_some_and(|token| token.doubted && token.is_alive(now))
    }

    pub fn is_finished(&self) -> bool {
        self.stopping && self.tokens.is_empty() && self.login_began.is_none()
    }

    pub fn standing(&self, id: TokenId) -> Option<TokenStanding> {
        let token = self.tokens.get(id)?;
        let newest = self.newest == Some(id);
        let is_final = token.life.as_ref().is_some_and(|life| life.is_final);
        let outgoing = !newest && (self.supplied || is_final);
        Some(TokenStanding { id, life: token.life.clone(), revoked: token.revoked, newest, outgoing })
    }

    pub fn standings(&self) -> Vec<TokenStanding> {
        self.tokens.keys().filter_map(|id| self.standing(id)).collect()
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
                    Some(Action::Login) => tokens.handle_login_failed(now),
                    Some(action) => tokens.handle_answer(action, Answer::Remaining(period)),
                    None => now = tokens.next_wake(now).unwrap(),
                }
                assert!(tokens.tokens[id].is_alive(now), "seed {seed}");
            }
            let life = tokens.standing(id).unwrap().life.unwrap();
            assert_eq!((life.ttl, life.is_final), (period, false), "seed {seed}");
        }
    }

    #[test]
    fn doubts_cause_no_login_and_do_not_hold_up_a_renewal() {
        let (mut tokens, start) = (Tokens::new(false, fastrand::Rng::with_seed(0)), Instant::now());
        let ttl = 30 * SECOND;
        let id = tokens.handle_login(Some(Lifetime::new(ttl, start + ttl, true)), start);
        for second in 1..100 {
            tokens.handle_doubt(id);
            let expected = if second % 10 == 0 { Action::Renew(id, ttl) } else { Action::Verify(id) };
            let now = start + SECOND * second;
            assert_eq!([tokens.poll_action(now), tokens.poll_action(now)], [Some(expected), None]);
            tokens.handle_answer(expected, Answer::Remaining(ttl));
        }
    }
}
