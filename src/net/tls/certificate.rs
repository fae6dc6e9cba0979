//! Reads and verifies the self-made `openssl` certificates that PostgreSQL and libpq accept and webpki does not.
//!
//! `x509 -req` makes version 1, `req -x509` marks even a server's certificate as a CA's, and both put the
//! host in the common name. PostgreSQL's manual teaches these commands.

use aws_lc_rs::digest;
use rustls::{
    CertificateError, DigitallySignedStruct, Error,
    client::danger::HandshakeSignatureValid,
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime},
};
use webpki::RawPublicKeyEntity;
use x509_cert::{
    Certificate,
    der::{Decode, Encode, oid::AssociatedOid},
    ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAltName, name::GeneralName},
};

fn parse(certificate: &CertificateDer) -> Result<Certificate, Error> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding.into())
}

pub fn public_key(certificate: &CertificateDer) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    let key = parse(certificate)?.tbs_certificate().subject_public_key_info().to_der();
    key.map(Into::into).map_err(|_| CertificateError::BadEncoding.into())
}

fn is_signed<'a>(
    signer: &CertificateDer,
    mut algorithms: impl Iterator<Item = &'a &'a dyn SignatureVerificationAlgorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let Ok(key) = public_key(signer) else { return false };
    RawPublicKeyEntity::try_from(&key)
        .is_ok_and(|key| algorithms.any(|each| key.verify_signature(*each, message, signature).is_ok()))
}

pub fn verify_tls12_handshake(
    message: &[u8],
    certificate: &CertificateDer,
    signed: &DigitallySignedStruct,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Result<HandshakeSignatureValid, Error> {
    let of_scheme =
        algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme).flat_map(|(_, each)| each.iter());
    let is_valid = is_signed(certificate, of_scheme, message, signed.signature());
    is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
}

/// Defines the methods that rustls' two verifier traits have in common, for a type that has an `algorithms` field.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            signer: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            certificate::verify_tls12_handshake(message, signer, signed, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            signer: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = certificate::public_key(signer)?;
            rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}
pub(super) use signature_methods;

/// Checks a certificate that webpki refused with `error` for being version 1 or marked as a CA. It is accepted only if
/// it is within its validity period, is not restricted to some purpose, and was signed directly by one of `trusted`.
pub fn verify_leniently(
    error: Error,
    certificate: &CertificateDer,
    trusted: &[CertificateDer],
    algorithms: &WebPkiSupportedAlgorithms,
    now: UnixTime,
) -> Result<(), Error> {
    let Error::InvalidCertificate(CertificateError::Other(other)) = &error else { return Err(error) };
    if !matches!(other.0.downcast_ref(), Some(webpki::Error::UnsupportedCertVersion | webpki::Error::CaUsedAsEndEntity))
    {
        return Err(error);
    }
    let parsed = parse(certificate)?;
    let facts = parsed.tbs_certificate();
    let [from, until] =
        [facts.validity().not_before, facts.validity().not_after].map(|time| time.to_unix_duration().as_secs());
    if !(from..=until).contains(&now.as_secs()) {
        return Err(CertificateError::Expired.into());
    }
    let is_confined = facts.extensions().into_iter().flatten().any(|extension| {
        let is_understood = [BasicConstraints::OID, KeyUsage::OID, SubjectAltName::OID].contains(&extension.extn_id);
        extension.extn_id == ExtendedKeyUsage::OID || extension.critical && !is_understood
    });
    let signed = facts.to_der().map_err(|_| CertificateError::BadEncoding)?;
    let has_signed = |authority| is_signed(authority, algorithms.all.iter(), &signed, parsed.signature().raw_bytes());
    if is_confined || !trusted.iter().any(has_signed) {
        let why =
            "invalid peer certificate: one of version 1, or marked as a CA, must be signed directly by a trusted CA";
        return Err(Error::General(why.into()));
    }
    Ok(())
}

fn names(certificate: &CertificateDer) -> Option<(Option<String>, Vec<GeneralName>)> {
    let parsed = parse(certificate).ok()?;
    let facts = parsed.tbs_certificate();
    let alternatives = facts.get_extension::<SubjectAltName>().ok()?.map(|(_, names)| names.0).unwrap_or_default();
    Some((facts.subject().common_name().ok()?.map(|name| name.value().into_owned()), alternatives))
}

/// Returns a certificate's common name, and its DNS and URI names.
pub fn client_names(certificate: &CertificateDer) -> ClientNames {
    let (common, alternatives) = names(certificate).unwrap_or_default();
    let alternatives = alternatives.into_iter().filter_map(|name| match name {
        GeneralName::DnsName(name) | GeneralName::UniformResourceIdentifier(name) => Some(name.to_string()),
        _ => None,
    });
    ClientNames { common, alternatives: alternatives.collect() }
}

/// The names in a client's certificate.
#[derive(Debug, Default)]
pub struct ClientNames {
    pub common: Option<String>,
    /// Its DNS and URI names.
    alternatives: Vec<String>,
}

impl ClientNames {
    /// The common name comes first.
    pub fn all(&self) -> impl Iterator<Item = &str> {
        self.common.iter().chain(&self.alternatives).map(String::as_str)
    }
}

/// Whether the certificate's common name matches `host`. As in libpq, the common name counts only if there is no
/// alternative name of the same kind as the host (DNS name or IP address).
pub fn has_host_as_common_name(certificate: &CertificateDer, host: &ServerName) -> bool {
    let Some((Some(common), alternatives)) = names(certificate) else { return false };
    let is_dns = matches!(host, ServerName::DnsName(_));
    let is_of_its_kind = |name: &GeneralName| {
        if is_dns { matches!(name, GeneralName::DnsName(_)) } else { matches!(name, GeneralName::IpAddress(_)) }
    };
    let host = host.to_str();
    let wildcard = host.split_once('.').filter(|_| is_dns).map(|(_, parent)| format!("*.{parent}"));
    !alternatives.iter().any(is_of_its_kind)
        && wildcard.iter().map(String::as_str).chain([&*host]).any(|name| name.eq_ignore_ascii_case(&common))
}

/// The `tls-server-end-point` channel binding of RFC 5929: a hash of the server's certificate.
pub fn channel_binding(certificate: &CertificateDer) -> Option<Vec<u8>> {
    let signed_with = parse(certificate).ok()?.signature_algorithm().oid.to_string();
    let hash = match signed_with.as_str() {
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" => &digest::SHA384,
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" => &digest::SHA512,
        "1.2.840.113549.1.1.4" | "1.2.840.113549.1.1.5" | "1.2.840.113549.1.1.11" | "1.2.840.10045.4.3.2" => {
            &digest::SHA256
        }
        _ => return None,
    };
    Some(digest::digest(hash, certificate).as_ref().to_vec())
}
