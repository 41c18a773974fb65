"""A local cluster's keys: one CA, the API server's certificate, and the token signer."""

import ipaddress
from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from hack.cluster.layout import API_SERVICE_ADDRESS, HUB_ADDRESS

_AUTHORITY = "CN=kubecollective-local"
_API_ADDRESSES = ("127.0.0.1", HUB_ADDRESS, API_SERVICE_ADDRESS)
_API_NAMES = (
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
)


def generate() -> dict[str, str]:
    """PEM files by name. The CA's own key is dropped: it has nothing more to sign."""
    authority_key, api_key, signer_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(3))
    signs_certificates = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    authority = (
        _certificate(_AUTHORITY, authority_key, authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
    )
    names: list[x509.GeneralName] = [x509.DNSName(name) for name in _API_NAMES]
    names += [x509.IPAddress(ipaddress.ip_address(address)) for address in _API_ADDRESSES]
    # The API server is also the kubelets' client, for exec, logs and port-forward.
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    api = (
        _certificate("CN=apiserver,O=system:masters", api_key, authority_key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
    )
    return {
        "ca.crt": _signed(authority, authority_key),
        "api.crt": _signed(api, authority_key),
        "api.key": _private(api_key),
        "signer.key": _private(signer_key),
    }


def _certificate(
    subject: str, key: ec.EllipticCurvePrivateKey, issuer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(timezone.utc)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(subject))
        .issuer_name(x509.Name.from_rfc4514_string(_AUTHORITY))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key()), False
        )
    )


def _signed(certificate: x509.CertificateBuilder, issuer: ec.EllipticCurvePrivateKey) -> str:
    signed = certificate.sign(issuer, hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM).decode()


def _private(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    ).decode()
