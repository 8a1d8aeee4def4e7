"""TLS, client certificates, passwords and ACLs, tested with Mosquitto and `probe_broker`."""

import json
import logging
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from edge_asd.config.load import load_config
from edge_asd.errors import ConfigError
from edge_asd.publish.connection import BrokerError, MqttConnection
from edge_asd.publish.probe import probe_broker
from tests.fixtures.broker import Broker, find_free_port, wait_until
from tests.fixtures.payloads import make_config, publish_initial_state
from tests.fixtures.publisher import open_publisher
from tests.fixtures.recordings import run_edge_asd

PASSWORD = "s3cret päss"
WEBSOCKETS_CONFIG = "socket_domain ipv4\nprotocol websockets"


@pytest.fixture(scope="module")
def secure_broker(tmp_path_factory):
    """One broker with extra ports for TLS, mutual TLS, WebSockets and password authentication."""
    directory, ca = tmp_path_factory.mktemp("secure_broker"), trustme.CA()
    ca.cert_pem.write_to_path(directory / "ca.pem")
    for name, subject in (("server", "127.0.0.1"), ("client", "box")):
        certificate = ca.issue_cert(subject)
        certificate.cert_chain_pems[0].write_to_path(directory / f"{name}.pem")
        certificate.private_key_pem.write_to_path(directory / f"{name}.key")
    (directory / "users").write_text(f"box:{PASSWORD}\nreader:{PASSWORD}\n", encoding="utf-8")
    (directory / "password").write_text(PASSWORD, encoding="utf-8")
    (directory / "acl").write_text("user box\ntopic edge-asd/box/#\nuser reader\ntopic read edge-asd/#\n")
    ports = SimpleNamespace(
        **{f"{name}_port": find_free_port() for name in ("tls", "mutual", "login", "ws", "wss")}
    )
    tls_config = f"allow_anonymous true\ncafile {directory}/ca.pem\n"
    tls_config += f"certfile {directory}/server.pem\nkeyfile {directory}/server.key"
    broker = Broker(
        directory,
        f"listener {ports.tls_port} 127.0.0.1\n{tls_config}\n"
        f"listener {ports.mutual_port} 127.0.0.1\n{tls_config}\nrequire_certificate true\n"
        f"listener {ports.ws_port} 127.0.0.1\n{WEBSOCKETS_CONFIG}\nallow_anonymous true\n"
        f"listener {ports.wss_port} 127.0.0.1\n{WEBSOCKETS_CONFIG}\n{tls_config}\n"
        f"listener {ports.login_port} 127.0.0.1\npassword_file {directory}/users\nacl_file {directory}/acl",
    )
    subprocess.run(["mosquitto_passwd", "-U", directory / "users"], check=True)
    with broker:
        yield SimpleNamespace(directory=directory, broker=broker, ca_path=directory / "ca.pem", **vars(ports))


def get_probe_failures(*args, **kwargs):
    results = probe_broker(make_config(*args, **kwargs))
    assert results and all(result.outcome == "ok" or result.remedy for result in results)
    return " ".join(f"{result.summary}. {result.remedy}" for result in results if result.outcome == "failed")


def test_tls_is_verified_by_default(tmp_path, secure_broker):
    assert "mqtt.ca_file" in get_probe_failures(tmp_path, secure_broker.tls_port, tls=True)
    assert "mismatch" in get_probe_failures(
        tmp_path, secure_broker.tls_port, ca_file=secure_broker.ca_path, host="localhost"
    )
    assert not get_probe_failures(tmp_path, secure_broker.tls_port, ca_file=secure_broker.ca_path)
    assert not get_probe_failures(tmp_path, secure_broker.tls_port, tls=True, tls_verify=False)


def test_ca_file_accepts_der_and_pem_with_byte_order_mark(tmp_path, secure_broker):
    text = secure_broker.ca_path.read_text()
    for content in (ssl.PEM_cert_to_DER_cert(text), text.replace("\n", "\r\n").encode("utf-8-sig")):
        (tmp_path / "ca.cer").write_bytes(content)
        assert not get_probe_failures(tmp_path, secure_broker.tls_port, ca_file=tmp_path / "ca.cer")


def test_wrong_port_is_reported_with_a_remedy(tmp_path, secure_broker):
    assert "TLS (mqtt.tls)" in get_probe_failures(tmp_path, secure_broker.tls_port)
    assert "port uses TLS" in get_probe_failures(tmp_path, secure_broker.broker.port, tls=True)
    assert "Start the broker" in get_probe_failures(tmp_path, find_free_port())
    assert probe_broker(make_config(tmp_path)) == []


@pytest.mark.parametrize("uses_tls", [False, True])
def test_every_client_uses_websockets_the_topic_prefix_and_the_client_id(tmp_path, secure_broker, uses_tls):
    prefix, broker = f"plant/hall {uses_tls}", secure_broker.broker
    settings = {"transport": "websockets", "topic_prefix": f"{prefix}/", "client_id": f"id{uses_tls}"}
    settings |= {"ca_file": secure_broker.ca_path} if uses_tls else {}
    port = secure_broker.wss_port if uses_tls else secure_broker.ws_port
    config = make_config(tmp_path, port, allow_commands=True, home_assistant=True, sparkplug=True, **settings)
    config_path = tmp_path / "config.yaml"
    config_path.write_text(config.model_dump_json())
    assert {result.outcome for result in probe_broker(config)} == {"ok"}
    subscriber = broker.subscribe(f"{prefix}/#", "homeassistant/#")
    with open_publisher(config, on_command=lambda _: {"reason": "Done"}) as publisher:
        publish_initial_state(publisher)
        broker.publish(f"{prefix}/box/pump/command", {"command": "acknowledge"})
        subscriber.wait_for_payload(f"{prefix}/box/pump/reply", command="acknowledge", ok=True)
        subscriber.wait_for_payload("/alarm/config", state_topic=f"{prefix}/box/pump/alarm")
        (row,) = json.loads(run_edge_asd("watch", "--config", config_path, "--json").stdout)
    assert (row["box"], row["machine"], row["condition"]) == ("box", "pump", "ok")
    assert f"{prefix}/box/pump/alarm" in run_edge_asd("tags", "--config", config_path).stdout
    for suffix in (" ", "-sparkplug ", "-watch-", "-check-"):
        assert f" as id{uses_tls}{suffix}" in broker.log_path.read_text()


def test_wrong_transport_is_reported_with_a_remedy(tmp_path, secure_broker):
    assert "serves WebSockets" in get_probe_failures(
        tmp_path, secure_broker.broker.port, transport="websockets"
    )
    assert "mqtt.transport" in get_probe_failures(tmp_path, secure_broker.ws_port)


def test_alpn_name_and_websocket_path_reach_the_server(tmp_path, secure_broker):
    """Mosquitto ignores both, so the peer is a TLS server that returns what it receives."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(secure_broker.directory / "server.pem", secure_broker.directory / "server.key")
    context.set_alpn_protocols(["h2", "x-amzn-mqtt-ca"])

    def read_request(server):
        with context.wrap_socket(server.accept()[0], server_side=True) as tls_socket:
            return tls_socket.selected_alpn_protocol(), tls_socket.recv(4096).splitlines()[0]

    settings = {"alpn": "x-amzn-mqtt-ca", "transport": "websockets", "websocket_path": "/ws?a=1"}
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as executor:
        server.settimeout(60)
        request = executor.submit(read_request, server)
        config = make_config(tmp_path, server.getsockname()[1], ca_file=secure_broker.ca_path, **settings)
        with pytest.raises(BrokerError, match="WebSocket handshake"):
            MqttConnection(config.mqtt, "box")
    assert request.result() == ("x-amzn-mqtt-ca", b"GET /ws?a=1 HTTP/1.1")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(
            ("topic_prefix", prefix)
            for prefix in ("", "/", "/a", "a//b", "a/+", "a/#", "$SYS", "a /b", "a\nb")
        ),
        *(("client_id", client_id) for client_id in ("", " ", "a\0")),
        *(("websocket_path", path) for path in ("mqtt", "/a b", "/a\r\nHost: b", "/without-websockets")),
        *(("alpn", name) for name in ("", "a b", "ü")),
    ],
)
def test_invalid_connection_setting_names_its_key(tmp_path, key, value):
    (tmp_path / "config.yaml").write_text(json.dumps({"mqtt": {"host": "127.0.0.1", key: value}}))
    with pytest.raises(ConfigError, match=key):
        load_config(tmp_path / "config.yaml")


def test_client_key_is_read_from_a_systemd_credential(tmp_path, secure_broker, monkeypatch):
    assert "mqtt.cert_file" in get_probe_failures(
        tmp_path, secure_broker.mutual_port, ca_file=secure_broker.ca_path
    )
    (tmp_path / "mqtt-key").write_bytes((secure_broker.directory / "client.key").read_bytes())
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    subscriber = secure_broker.broker.subscribe()
    config = make_config(
        tmp_path,
        secure_broker.mutual_port,
        ["tls"],
        ca_file=secure_broker.ca_path,
        cert_file=secure_broker.directory / "client.pem",
    )
    with open_publisher(config) as publisher:
        publish_initial_state(publisher, ["tls"])
    assert subscriber.wait_for_payload("/tls/health")["ok"]


def test_invalid_credentials_fail_at_startup_and_name_the_config_key(tmp_path, secure_broker):
    key = serialization.load_pem_private_key((secure_broker.directory / "client.key").read_bytes(), None)
    key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (tmp_path / "encrypted.key").write_bytes(
        key.private_bytes(*key_format, serialization.BestAvailableEncryption(b"x"))
    )
    (tmp_path / "empty").touch()
    cert_path = secure_broker.directory / "client.pem"
    for message, settings in {
        "ca_file: cannot read": {"ca_file": tmp_path / "absent"},
        "ca_file: .* contains no certificate": {"ca_file": tmp_path / "empty"},
        "must contain its private key": {
            "cert_file": cert_path,
            "key_file": secure_broker.directory / "server.key",
        },
        "has a passphrase": {"cert_file": cert_path, "key_file": tmp_path / "encrypted.key"},
        "first line is empty": {"username": "box", "password_file": tmp_path / "empty"},
    }.items():
        config = make_config(tmp_path, secure_broker.tls_port, **settings)
        with pytest.raises(ConfigError, match=message), open_publisher(config):
            pass


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_password_file_accepts_common_encodings(tmp_path, secure_broker, encoding):
    (tmp_path / "password").write_bytes(f"{PASSWORD}\r\n".encode(encoding))
    assert not get_probe_failures(
        tmp_path, secure_broker.login_port, username="box", password_file=tmp_path / "password"
    )


def test_blank_systemd_credential_is_ignored(tmp_path, secure_broker, monkeypatch):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    for name in ("mqtt-key", "mqtt-password"):
        (tmp_path / name).write_text("\n")
    (tmp_path / "combined.pem").write_text(
        "".join((secure_broker.directory / f"client.{suffix}").read_text() for suffix in ("pem", "key"))
    )
    assert not get_probe_failures(
        tmp_path,
        secure_broker.mutual_port,
        ca_file=secure_broker.ca_path,
        cert_file=tmp_path / "combined.pem",
        username="box",
    )


def test_wrong_password_is_not_logged_and_is_reread_on_reconnect(
    tmp_path, secure_broker, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    (tmp_path / "mqtt-password").write_text("s3cret wrong")
    with open_publisher(make_config(tmp_path, secure_broker.login_port, username="box")) as publisher:
        wait_until(lambda: "not authorized" in caplog.text)
        (tmp_path / "mqtt-password").write_text(PASSWORD, encoding="utf-8")
        publish_initial_state(publisher)
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    "section",
    [
        "password: s3cret",
        "username: a, password_file: s3cret",
        "host: 'mqtt://a:s3cret@127.0.0.1'",
        "port: s3cret",
    ],
)
def test_misplaced_password_is_not_included_in_the_error(tmp_path, section):
    host = "" if "host" in section else "host: 127.0.0.1, "
    (tmp_path / "config.yaml").write_text(f"mqtt: {{{host}{section}}}")
    with (
        pytest.raises(ConfigError) as exc_info,
        open_publisher(load_config(tmp_path / "config.yaml", state_dir=tmp_path)),
    ):
        pass
    assert "s3cret" not in str(exc_info.value).replace(str(tmp_path), "")


def test_probe_detects_missing_permissions(tmp_path, secure_broker):
    login = {"password_file": secure_broker.directory / "password"}
    assert "publish to edge-asd/box/#" in get_probe_failures(
        tmp_path, secure_broker.login_port, username="reader", **login
    )
    assert "was not received back" in get_probe_failures(
        tmp_path, secure_broker.login_port, username="reader", protocol="3.1.1", **login
    )
    assert not get_probe_failures(
        tmp_path, secure_broker.login_port, username="box", protocol="3.1.1", **login
    )
    assert "homeassistant/#" in get_probe_failures(
        tmp_path, secure_broker.login_port, username="box", home_assistant=True, **login
    )
    assert "mqtt.username" in get_probe_failures(tmp_path, secure_broker.login_port)


def test_probe_does_not_affect_a_running_daemon(tmp_path, broker):
    subscriber = broker.subscribe()
    with open_publisher(make_config(tmp_path, broker.port)) as publisher:
        publish_initial_state(publisher)
        assert not get_probe_failures(tmp_path, broker.port)
        assert len(broker.get_retained()) == 3
        assert [payload["online"] for payload in subscriber.get_payloads("/online")] == [True]
