//! Whose certificates are trusted.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// `rustls-native-certs` looks for OpenSSL's files on these systems, and they have none. Android's
/// own verifier can be reached only through the app's Java VM.
const HAS_READABLE_ROOTS: bool =
    !cfg!(any(target_os = "android", all(target_vendor = "apple", not(target_os = "macos"))));

pub(super) fn config() -> TlsConfig {
    // These are the system's, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    let roots = roots(rustls_native_certs::load_native_certs().certs, HAS_READABLE_ROOTS);
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
    #[allow(deprecated, reason = "the provider that replaces it takes minutes to compile")]
    let provider = rustls::crypto::ring::default_provider();
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(RootCerts::from(roots))
        .build()
}

/// Those that were `found`, or Mozilla's on a system that has none to find.
fn roots(
    found: Vec<CertificateDer<'static>>,
    has_readable_roots: bool,
) -> Vec<CertificateDer<'static>> {
    if has_readable_roots || !found.is_empty() {
        return found;
    }
    webpki_root_certs::TLS_SERVER_ROOT_CERTS.to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_phone_trusts_the_public_authorities_unless_it_is_given_others() {
        let mut store = rustls::RootCertStore::empty();
        store.add_parsable_certificates(roots(Vec::new(), false));
        for name in ["Amazon Root CA 1", "ISRG Root X1"].map(str::as_bytes) {
            assert!(
                store.roots.iter().any(|it| it.subject.windows(name.len()).any(|it| it == name))
            );
        }
        let own = vec![CertificateDer::from(vec![1, 2, 3])];
        assert_eq!(roots(own.clone(), false), own);
        assert_eq!(roots(Vec::new(), true), []);
    }
}
