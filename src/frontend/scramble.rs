//! The hashes that check MySQL's two challenge-response logins, `mysql_native_password` and `caching_sha2_password`.

use aws_lc_rs::digest::{self, Algorithm, Digest, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};
use subtle::ConstantTimeEq;

/// A password hashed twice, in each of the two ways. The default matches no proof.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct ScrambleHashes {
    sha1: [u8; 20],
    sha256: [u8; 32],
}

fn hash(algorithm: &'static Algorithm, parts: &[&[u8]]) -> Digest {
    digest::digest(algorithm, &parts.concat())
}

/// A proof is the password's single hash, masked with a hash of the nonce and the double hash.
fn proves(algorithm: &'static Algorithm, proof: &[u8], mask: Digest, stored: &[u8]) -> bool {
    let unmasked: Vec<_> = proof.iter().zip(mask.as_ref()).map(|(masked, mask)| masked ^ mask).collect();
    proof.len() == stored.len() && bool::from(hash(algorithm, &[&unmasked]).as_ref().ct_eq(stored))
}

impl ScrambleHashes {
    pub fn of_password(password: &str) -> Self {
        let twice = |algorithm| hash(algorithm, &[hash(algorithm, &[password.as_bytes()]).as_ref()]);
        Self {
            sha1: twice(&SHA1).as_ref().try_into().unwrap_or_default(),
            sha256: twice(&SHA256).as_ref().try_into().unwrap_or_default(),
        }
    }

    pub fn accepts_native(&self, nonce: &[u8], proof: &[u8]) -> bool {
        proves(&SHA1, proof, hash(&SHA1, &[nonce, &self.sha1]), &self.sha1)
    }

    pub fn accepts_sha2(&self, nonce: &[u8], proof: &[u8]) -> bool {
        proves(&SHA256, proof, hash(&SHA256, &[&self.sha256, nonce]), &self.sha256)
    }
}

#[cfg(test)]
mod tests {
    use mysql_common::scramble::{scramble_native, scramble_sha256};

    use super::*;

    #[test]
    fn only_the_proof_of_the_right_password_and_nonce_passes() {
        let (hashes, nonce, other) = (ScrambleHashes::of_password("pä55"), [7; 20], [8; 20]);
        let native = |password: &str, nonce| scramble_native(nonce, password.as_bytes()).unwrap().to_vec();
        let sha2 = |password: &str, nonce| scramble_sha256(nonce, password.as_bytes()).unwrap().to_vec();
        assert!(hashes.accepts_native(&nonce, &native("pä55", &nonce)));
        assert!(hashes.accepts_sha2(&nonce, &sha2("pä55", &nonce)));
        for wrong in
            [native("pa55", &nonce), native("pä55", &other), sha2("pa55", &nonce), sha2("pä55", &other), vec![]]
        {
            assert!(!hashes.accepts_native(&nonce, &wrong) && !hashes.accepts_sha2(&nonce, &wrong));
        }
        assert!(!ScrambleHashes::default().accepts_native(&nonce, &[0; 20]));
    }
}
