//! Encrypts a connection, and has both ends prove the secret on it.
//!
//! TLS 1.3 runs with a throwaway key that nobody checks. Each end then sends a MAC, under the secret, of keying
//! material that only this connection has, so a proof is useless on any other and a party in the middle has none.
//! The caller proves first: a stranger gets nothing that depends on the secret or the job.

use std::io;
use std::sync::Arc;

use ring::hmac;
use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConnectionCommon, DigitallySignedStruct, ServerConfig, SignatureScheme};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Secret, Stream};

const CALLER: &[u8] = b"EXPORTER-forebay-caller";
const LISTENER: &[u8] = b"EXPORTER-forebay-listener";

pub(crate) struct Tls {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
    key: hmac::Key,
    group: Vec<u8>,
}

impl Tls {
    pub fn new(secret: &Secret, group: &[u8]) -> Result<Self, rustls::Error> {
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but the alternative is a large C build")]
        let (provider, versions) = (Arc::new(rustls::crypto::ring::default_provider()), [&rustls::version::TLS13]);
        let pair =
            Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).map_err(|_| rustls::Error::FailedToGetRandomBytes)?;
        let signer = provider.key_provider.load_private_key(PrivateKeyDer::Pkcs8(pair.as_ref().to_vec().into()))?;
        let certified = CertifiedKey::new(vec![CertificateDer::from(vec![0])], signer);
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
        server.send_tls13_tickets = 0;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(ProvedLater))
            .with_no_client_auth();
        client.enable_sni = false;
        let key = hmac::Key::new(hmac::HMAC_SHA256, &secret.0);
        Ok(Self { connector: Arc::new(client).into(), acceptor: Arc::new(server).into(), key, group: group.into() })
    }

    pub async fn connect(&self, stream: impl Stream) -> io::Result<Box<dyn Stream>> {
        let name = ServerName::try_from("forebay").map_err(io::Error::other)?;
        let mut stream = self.connector.connect(name, stream).await?;
        let [ours, theirs] = self.challenges(stream.get_ref().1, [CALLER, LISTENER])?;
        self.prove(&mut stream, &ours).await?;
        self.check(&mut stream, &theirs).await?;
        Ok(Box::new(stream))
    }

    pub async fn accept(&self, stream: impl Stream) -> io::Result<Box<dyn Stream>> {
        let mut stream = self.acceptor.accept(stream).await?;
        let [ours, theirs] = self.challenges(stream.get_ref().1, [LISTENER, CALLER])?;
        self.check(&mut stream, &theirs).await?;
        self.prove(&mut stream, &ours).await?;
        Ok(Box::new(stream))
    }

    fn challenges<T>(&self, connection: &ConnectionCommon<T>, labels: [&[u8]; 2]) -> io::Result<[[u8; 32]; 2]> {
        let export = |label| connection.export_keying_material([0; 32], label, Some(&self.group));
        Ok([export(labels[0]).map_err(io::Error::other)?, export(labels[1]).map_err(io::Error::other)?])
    }

    async fn prove(&self, stream: &mut impl Stream, challenge: &[u8]) -> io::Result<()> {
        stream.write_all(hmac::sign(&self.key, challenge).as_ref()).await?;
        stream.flush().await
    }

    async fn check(&self, stream: &mut impl Stream, challenge: &[u8]) -> io::Result<()> {
        let mut proof = [0; 32];
        if stream.read_exact(&mut proof).await.is_ok() && hmac::verify(&self.key, challenge, &proof).is_ok() {
            return Ok(());
        }
        let cure = "it has another secret or belongs to another job; give all nodes one home or one FOREBAY_SECRET";
        Err(io::Error::new(io::ErrorKind::PermissionDenied, cure))
    }
}

/// Accepts any listener for the length of the handshake.
#[derive(Debug)]
struct ProvedLater;

type Verdict = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for ProvedLater {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Verdict {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Verdict {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tls(secret: u8, group: &str) -> Tls {
        Tls::new(&Secret::new(&[secret; 16]).unwrap(), group.as_bytes()).unwrap()
    }

    #[tokio::test]
    async fn both_ends_need_the_secret_and_the_job() {
        for (caller, is_welcome) in [(tls(b'a', "job"), true), (tls(b'b', "job"), false), (tls(b'a', "other"), false)] {
            let ((near, far), listener) = (tokio::io::duplex(1 << 16), tls(b'a', "job"));
            let (called, accepted) = tokio::join!(caller.connect(near), listener.accept(far));
            assert_eq!((called.is_ok(), accepted.is_ok()), (is_welcome, is_welcome));
        }
    }

    #[tokio::test]
    async fn a_stranger_is_sent_nothing_after_the_handshake() {
        let ((near, far), member, stranger) = (tokio::io::duplex(1 << 16), tls(b'a', "job"), tls(b'b', "job"));
        let call = async {
            let (mut stream, mut heard) =
                (stranger.connector.connect("x".try_into().unwrap(), near).await.unwrap(), vec![]);
            stream.write_all(&[0; 32]).await.unwrap();
            let _ = stream.read_to_end(&mut heard).await;
            heard
        };
        let (heard, accepted) = tokio::join!(call, member.accept(far));
        assert!(heard.is_empty() && accepted.is_err());
    }

    #[tokio::test]
    async fn a_proof_cannot_be_passed_on_from_the_middle() {
        let ((near, left), (right, far)) = (tokio::io::duplex(1 << 16), tokio::io::duplex(1 << 16));
        let (member, stranger) = (tls(b'a', "job"), tls(b'b', "job"));
        let middle = async {
            let mut left = stranger.acceptor.accept(left).await.unwrap();
            let mut right = stranger.connector.connect("x".try_into().unwrap(), right).await.unwrap();
            let _ = tokio::io::copy_bidirectional(&mut left, &mut right).await;
        };
        let (called, accepted, ()) = tokio::join!(member.connect(near), member.accept(far), middle);
        assert!(called.is_err() && accepted.is_err());
    }
}
