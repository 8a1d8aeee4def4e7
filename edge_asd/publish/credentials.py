"""The broker password and TLS certificates. Read for every connection, so rotation needs no restart."""

import codecs
import os
import ssl
from pathlib import Path

from edge_asd.config.schema import MqttConfig
from edge_asd.errors import ConfigError

_MAX_PASSWORD_BYTES = 65_535  # The limit of the MQTT protocol.


def _find_systemd_credential(name: str) -> Path | None:
    directory = os.environ.get("CREDENTIALS_DIRECTORY")
    path = Path(directory, name) if directory else None
    # The systemd unit substitutes a blank line for a missing file.
    return path if path and os.access(path, os.R_OK) and path.read_bytes().strip() else None


def read_password(mqtt: MqttConfig) -> bytes | None:
    """Return the first line of the password file. Accepts a byte order mark, UTF-16 and CRLF."""
    path = mqtt.password_file or _find_systemd_credential("mqtt-password")
    if not path or not mqtt.username:
        return None
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_PASSWORD_BYTES)
    except OSError as error:
        # Omit the path: the most likely mistake is the password itself as the value of password_file.
        raise ConfigError(f"mqtt.password_file: cannot read the file: {error.strerror}") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    if not lines or not lines[0]:
        raise ConfigError(f"{path}: the first line is empty; expected the broker password.")
    return lines[0]


def create_tls_context(mqtt: MqttConfig) -> ssl.SSLContext | None:
    if not mqtt.uses_tls:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not mqtt.tls_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif mqtt.ca_file:
        _load_ca_certificate(context, mqtt.ca_file)
    else:
        context.load_default_certs()
    if mqtt.alpn:
        context.set_alpn_protocols([mqtt.alpn])
    if mqtt.cert_file:
        key_path = mqtt.key_file or _find_systemd_credential("mqtt-key") or mqtt.cert_file
        _load_client_certificate(context, mqtt.cert_file, key_path)
    return context


def _load_ca_certificate(context: ssl.SSLContext, ca_path: Path) -> None:
    try:
        # Windows exports certificates as DER, or as PEM with a byte order mark.
        content = ca_path.read_bytes()
        is_pem = b"-----BEGIN" in content
        context.load_verify_locations(cadata=content.decode("ascii", "ignore") if is_pem else content)
    except (ssl.SSLError, ValueError):
        raise ConfigError(f"mqtt.ca_file: {ca_path} contains no certificate in PEM or DER format") from None
    except OSError as error:
        raise ConfigError(f"mqtt.ca_file: cannot read {ca_path}: {error.strerror}") from None


def _load_client_certificate(context: ssl.SSLContext, cert_path: Path, key_path: Path) -> None:
    def reject_passphrase_prompt() -> str:
        raise ConfigError(f"mqtt.key_file: {key_path} has a passphrase. Remove it with `openssl pkey`.")

    try:
        context.load_cert_chain(cert_path, key_path, reject_passphrase_prompt)
    except ssl.SSLError:
        raise ConfigError(
            f"mqtt.cert_file: {cert_path} must be a PEM certificate, and {key_path} must contain its private "
            "key. Set the key with mqtt.key_file or the systemd credential mqtt-key."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"mqtt.cert_file: cannot read {cert_path} or {key_path}: {error.strerror}"
        ) from None
