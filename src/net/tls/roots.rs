//! Loads the certificate authorities that a server's certificate is verified against.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, OnceLock, Weak},
};

use parking_lot::Mutex;
use rustls::{RootCertStore, pki_types::CertificateDer};

use super::{parse_certificates, read_certificates};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Roots {
    System,
    File(PathBuf),
    Directory(PathBuf),
    Pem(String),
}

impl Roots {
    pub(super) fn load(&self, cache: &RootCache) -> io::Result<Arc<Trusted>> {
        let certificates = match self {
            Self::System => return Ok(Trusted::by_system()),
            Self::File(path) => read_certificates(path)?,
            Self::Pem(pem) => parse_certificates(pem, &"the CA text")?,
            Self::Directory(path) => match rustls_native_certs::load_certs_from_paths(None, Some(path)).certs {
                none if none.is_empty() => {
                    return Err(io::Error::other(format!("{} holds no PEM certificate", path.display())));
                }
                certificates => certificates,
            },
        };
        Ok(cache.share(certificates))
    }
}

/// Keeps one copy of equal sets of roots. A cloud's bundle takes over 100 KiB, and each backend reads it anew.
#[derive(Clone, Default)]
pub struct RootCache(Arc<Mutex<Vec<Weak<Trusted>>>>);

impl RootCache {
    pub(super) fn share(&self, certificates: Vec<CertificateDer<'static>>) -> Arc<Trusted> {
        let mut in_use = self.0.lock();
        in_use.retain(|known| known.strong_count() > 0);
        let equal = in_use.iter().filter_map(Weak::upgrade).find(|known| known.certificates == certificates);
        equal.unwrap_or_else(|| {
            let fresh = Arc::new(Trusted::new(certificates));
            in_use.push(Arc::downgrade(&fresh));
            fresh
        })
    }
}

#[derive(Debug)]
pub(super) struct Trusted {
    pub certificates: Vec<CertificateDer<'static>>,
    pub store: RootCertStore,
}

impl Trusted {
    fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(certificates.iter().cloned());
        Self { certificates, store }
    }

    /// Returns the system's roots. They are loaded once for the whole process, because there are hundreds of them.
    fn by_system() -> Arc<Self> {
        static LOADED: OnceLock<Arc<Trusted>> = OnceLock::new();
        if let Some(loaded) = LOADED.get() {
            return loaded.clone();
        }
        let fresh = Arc::new(Self::new(rustls_native_certs::load_native_certs().certs));
        // An empty result is not cached, because the cause may be temporary, such as a lack of file descriptors.
        if fresh.store.is_empty() { fresh } else { LOADED.get_or_init(|| fresh).clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_roots_are_kept_once_and_only_while_in_use() {
        let cache = RootCache::default();
        let share = |byte| cache.share(vec![vec![byte].into()]);
        let (first, again, renewed) = (share(1), share(1), share(2));
        assert!(Arc::ptr_eq(&first, &again) && !Arc::ptr_eq(&first, &renewed));
        drop((first, again));
        share(2);
        assert_eq!(cache.0.lock().len(), 1);
    }
}
