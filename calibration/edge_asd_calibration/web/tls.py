"""Selects the console's certificate: the configured one, or else a self-signed one."""

import ipaddress
import logging
import os
import ssl
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from edge_asd.config.schema import Config
from edge_asd.errors import ConfigError
from edge_asd.utils.files import atomic_write_bytes, chown_to_parent_owner
from edge_asd_calibration.web.guards import list_host_names
from edge_asd_calibration.web.users import get_console_directory

log = logging.getLogger(__name__)

_VALIDITY = timedelta(days=820)  # Apple's systems reject a server certificate of more than 825 days.
_RENEWAL_MARGIN = timedelta(days=60)
_KEY_CREDENTIAL = "web-key"


def prepare_certificate(config: Config) -> tuple[Path, Path]:
    """Return the paths of a usable certificate chain and of its key, or raise ConfigError."""
    if not (cert_path := config.web.cert_file):
        path = _prepare_self_signed(config)
        return path, path
    key_path = config.web.key_file or _find_key_credential() or cert_path
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert_path, key_path, password="")
    except OSError as error:
        raise ConfigError(
            f"web.cert_file {cert_path} with the key {key_path} is unusable: {error.strerror}. "
            "Expected a PEM certificate and its unencrypted PEM key, both readable by the service."
        ) from None
    return cert_path, key_path


def _find_key_credential() -> Path | None:
    directory = os.environ.get("CREDENTIALS_DIRECTORY")
    with suppress(OSError):
        if directory and (path := Path(directory, _KEY_CREDENTIAL)).read_bytes().strip():
            return path
    return None


def _prepare_self_signed(config: Config) -> Path:
    """The file is reused while it is valid for the box's names, so that browsers keep their exception."""
    path = get_console_directory(config.state_dir) / "self-signed.pem"
    names = x509.SubjectAlternativeName(map(_parse_name, list_host_names(config.web)))
    now, certificate = datetime.now(timezone.utc), None
    with suppress(FileNotFoundError, ValueError, x509.ExtensionNotFound):
        stored = x509.load_pem_x509_certificate(path.read_bytes())
        is_current = stored.not_valid_before_utc <= now < stored.not_valid_after_utc - _RENEWAL_MARGIN
        if is_current and stored.extensions.get_extension_for_class(type(names)).value == names:
            certificate = stored
    certificate = certificate or _write_self_signed(path, names, now)
    fingerprint = certificate.fingerprint(hashes.SHA256()).hex(":").upper()
    log.info("The certificate is self-signed. Its SHA-256 fingerprint is %s", fingerprint)
    return path


def _parse_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name.encode("idna").decode())


def _write_self_signed(path: Path, names: x509.SubjectAlternativeName, now: datetime) -> x509.Certificate:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "edge-asd")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _VALIDITY)
        .add_extension(names, critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    atomic_write_bytes(path, certificate.public_bytes(pem) + key_pem, 0o600)
    chown_to_parent_owner(path)
    return certificate
