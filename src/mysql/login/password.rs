//! Checks a client's password, by `caching_sha2_password` or `mysql_native_password`, or gets its token.
//!
//! Whatever is wrong, the client goes through the same exchange and gets the same error.

use tokio::sync::Semaphore;
use tracing::warn;

use super::{Handshake, LoginError, MAX_PACKET_BYTES, MAX_TOKEN_PACKET_BYTES};
use crate::{
    frontend::{Authenticated, Authentication, Challenge, Login, PasswordHashes, PasswordKind},
    mysql::wire::{
        self, Capabilities,
        handshake::{CACHING_SHA2, CLEAR_PASSWORD, FAST_AUTH_SUCCESS, NATIVE_PASSWORD, PERFORM_FULL_AUTH, Response},
        marker, write_packet,
    },
    net::{Link, Stream},
};

pub struct Exchange<'e> {
    pub link: &'e mut Link,
    pub handshake: &'e mut Handshake,
    pub hashing: &'e Semaphore,
}

impl Exchange<'_> {
    /// Returns `None` if the client need not authenticate. It must then still get the replies that its plugin expects.
    pub async fn run<'l>(
        mut self,
        login: &'l Login<'l>,
        response: &'l Response,
    ) -> Result<Option<Authenticated<'l>>, LoginError> {
        if !login.needs_authentication() {
            let (plugin, proof) = self.first_proof(response).await?;
            self.accept(plugin, &proof);
            return Ok(None);
        }
        let mut authentication = Authentication::begin(login, &response.user, self.link.stream.peer_uid()).await?;
        let (challenge, nonce) = (authentication.challenge, self.handshake.nonce);
        if challenge.is_for_token() {
            let is_right = authentication.check_token(&self.token(response).await?).await?;
            return Ok(Some(authentication.finish(is_right, None).await?));
        }
        let (plugin, proof) = self.first_proof(response).await?;
        let is_proved = authentication.hashes.iter().any(|PasswordHashes { scramble, .. }| match plugin {
            CACHING_SHA2 => scramble.accepts_sha2(&nonce, &proof),
            _ => scramble.accepts_native(&nonce, &proof),
        });
        if challenge == Challenge::None || is_proved && challenge != Challenge::Text && authentication.may_succeed() {
            self.accept(plugin, &proof);
            return Ok(Some(authentication.finish(true, None).await?));
        }
        let may_ask_for_text = !matches!(self.link.stream, Stream::Tcp(_))
            && response.capabilities.contains(Capabilities::CLIENT_PLUGIN_AUTH)
            && proof.len() > 1;
        let has_only_hash = authentication.hashes[0].kind().is_some_and(|kind| kind != PasswordKind::Plain);
        if authentication.may_succeed() && !may_ask_for_text && (has_only_hash || challenge == Challenge::Text) {
            let (user, peer) = (&*String::from_utf8_lossy(&response.user), self.handshake.peer);
            warn!(user, %peer, "a user with a SCRAM verifier, an MD5 hash or LDAP needs a password, and TLS or a Unix socket");
        }
        let is_right = may_ask_for_text && self.check_text(plugin, &mut authentication).await?;
        Ok(Some(authentication.finish(is_right, None).await?))
    }

    /// A client whose plugin is not the greeting's may hold its proof back until it is asked.
    async fn first_proof(&mut self, response: &Response) -> Result<(&'static [u8], Vec<u8>), LoginError> {
        let known = [CACHING_SHA2, NATIVE_PASSWORD].into_iter().find(|plugin| *plugin == response.plugin);
        let can_switch = response.capabilities.contains(Capabilities::CLIENT_PLUGIN_AUTH);
        match known {
            Some(plugin) if !response.proof.is_empty() || plugin == self.handshake.plugin || !can_switch => {
                Ok((plugin, response.proof.clone()))
            }
            _ => {
                let plugin = known.unwrap_or(self.handshake.plugin);
                Ok((plugin, self.switch_to(plugin).await?))
            }
        }
    }

    /// Gets a token as it is, with one switch of plugins at most, since MySQL's own client allows no more.
    async fn token(&mut self, response: &Response) -> Result<Vec<u8>, LoginError> {
        let has_proof_by = |plugin| response.plugin == plugin && response.proof.len() > 1;
        let mut token = if has_proof_by(CLEAR_PASSWORD) {
            response.proof.clone()
        } else if !response.capabilities.contains(Capabilities::CLIENT_PLUGIN_AUTH) {
            Vec::new()
        } else if matches!(self.link.stream, Stream::Tcp(_)) {
            // On plain TCP, caching_sha2_password would encrypt it with RSA, which no token fits in.
            self.ask_for(&[&[marker::EOF], CLEAR_PASSWORD, &[0]].concat(), MAX_TOKEN_PACKET_BYTES).await?
        } else if has_proof_by(CACHING_SHA2) || self.switch_to(CACHING_SHA2).await?.len() > 1 {
            self.ask_for(&[marker::AUTH_MORE_DATA, PERFORM_FULL_AUTH], MAX_TOKEN_PACKET_BYTES).await?
        } else {
            Vec::new()
        };
        token.pop_if(|last| *last == 0);
        Ok(token)
    }

    async fn switch_to(&mut self, plugin: &[u8]) -> Result<Vec<u8>, LoginError> {
        self.ask(&[&[marker::EOF], plugin, &[0], &self.handshake.nonce, &[0]].concat()).await
    }

    async fn ask(&mut self, payload: &[u8]) -> Result<Vec<u8>, LoginError> {
        self.ask_for(payload, MAX_PACKET_BYTES).await
    }

    async fn ask_for(&mut self, payload: &[u8], max_bytes: usize) -> Result<Vec<u8>, LoginError> {
        self.send(payload);
        Ok(wire::receive(self.link, &mut self.handshake.sequence, max_bytes).await?)
    }

    fn send(&mut self, payload: &[u8]) {
        write_packet(&mut self.link.outbox, &mut self.handshake.sequence, |out| out.extend_from_slice(payload));
    }

    /// A client with no password sends nothing or one NUL, and expects the OK at once.
    fn accept(&mut self, plugin: &[u8], proof: &[u8]) {
        if plugin == CACHING_SHA2 && proof.len() > 1 {
            self.send(&[marker::AUTH_MORE_DATA, FAST_AUTH_SUCCESS]);
        }
    }

    /// Asks for the password itself, which is the only way to check it against a hash or with LDAP. Clients send it
    /// over TLS or a Unix socket without any option.
    async fn check_text(&mut self, plugin: &[u8], authentication: &mut Authentication<'_>) -> Result<bool, LoginError> {
        if plugin != CACHING_SHA2 {
            self.switch_to(CACHING_SHA2).await?;
        }
        let text = self.ask(&[marker::AUTH_MORE_DATA, PERFORM_FULL_AUTH]).await?;
        let Ok(password) = String::from_utf8(text.strip_suffix(&[0]).unwrap_or(&text).to_vec()) else {
            return Ok(false);
        };
        let _turn = if authentication.challenge == Challenge::Text { None } else { Some(self.hashing.acquire().await) };
        Ok(authentication.check_text(password).await?)
    }
}
