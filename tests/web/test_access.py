"""The access rules of a real `edge-asd web` process, without a daemon."""

import json
import os
import pty
import ssl
import subprocess
import sys
import time

import pytest
import requests
import trustme
from click.testing import CliRunner

from edge_asd.cli import main
from edge_asd.config.load import load_config, parse_config
from edge_asd.errors import ConfigError
from edge_asd_calibration.web.tls import prepare_certificate
from edge_asd_calibration.web.users import ROLES, UserStore, verify_password
from tests.fixtures.console import PASSWORD, ConsoleClient, add_users, start_console, start_process
from tests.fixtures.daemon import EDGE_ASD_COMMAND
from tests.fixtures.history import fill_history

# Every other GET needs a viewer. A new route with another method fails the test until it is listed.
REQUIRED_ROLES = {
    ("POST", "/api/session"): None,
    ("DELETE", "/api/session"): "viewer",
    ("GET", "/api/events/{event_id}/comparison"): "operator",
    ("GET", "/api/events/{event_id}/clip"): "operator",
    ("GET", "/api/machines/{machine_id}/recordings/{reference}/excerpt"): "operator",
    ("POST", "/api/events/{event_id}/acknowledge"): "operator",
    ("POST", "/api/events/{event_id}/resolve"): "operator",
    ("POST", "/api/events/{event_id}/mark"): "operator",
    ("POST", "/api/machines/{machine_id}/shelve"): "operator",
    ("POST", "/api/machines/{machine_id}/undo"): "operator",
    ("GET", "/api/backup"): "engineer",
    ("POST", "/api/machines/{machine_id}/test-alarm"): "engineer",
    ("POST", "/api/machines/{machine_id}/calibrate"): "engineer",
    ("POST", "/api/machines/{machine_id}/revert"): "engineer",
    ("POST", "/api/machines/{machine_id}/forget"): "engineer",
    ("POST", "/api/machines/{machine_id}/segments"): "engineer",
    ("DELETE", "/api/jobs/{job_id}"): "engineer",
}
PATH_VALUES = {"machine_id": "pump", "event_id": "0-pump", "reference": "a", "job_id": "a", "table": "events"}


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("access") / "state"
    fill_history(state_dir, "pump", time.time(), 0.1, event_count=1)
    add_users(state_dir)
    return state_dir


@pytest.fixture(scope="module")
def url(state_dir):
    (config_path := state_dir.with_name("config.yaml")).write_text(
        "machines: [{id: pump}]\nweb: {url: 'http://console.test:81'}"
    )
    with start_console(config_path) as url:
        yield url


@pytest.fixture(scope="module")
def clients(url):
    return {role: ConsoleClient(url, role) for role in ROLES}


@pytest.fixture(scope="module")
def routes(clients):
    """(method, path, role) of all routes that need a session."""
    paths = clients["viewer"].get_json("/api/openapi.json")["paths"]
    keys = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert set(REQUIRED_ROLES) <= set(keys) and all(key in REQUIRED_ROLES or key[0] == "GET" for key in keys)
    roles = {key: REQUIRED_ROLES.get(key, "viewer") for key in keys}
    return [(method, path.format(**PATH_VALUES), role) for (method, path), role in roles.items() if role]


def run_users(state_dir, *arguments, password=None):
    return CliRunner().invoke(main, ["users", *arguments, "--state", str(state_dir)], input=password)


def test_every_route_refuses_a_missing_login(url, routes):
    client = ConsoleClient(url)
    for method, path, _ in routes:
        assert client.request(method, path, data="{").status_code == 401, path
    for path in (
        "/api/openapi.json",
        "/api/new-route",
        "/static/a.js",
        "/static/public/%2e%2e%2fa",
    ):
        assert client.get(path).status_code == 401, path
    for path in "/", "/events", "/events/0-pump", "/machines/pump", "/machines/pump/commissioning", "/docs":
        response = client.get(path)
        assert (response.status_code, response.content) == (303, b"")
        assert response.headers["Location"] == f"/login?next={requests.utils.quote(path, safe='')}"


def test_every_route_refuses_exactly_the_lower_roles(clients, routes):
    for method, path, required_role in routes:
        for role, client in clients.items():
            if (method, path) != ("DELETE", "/api/session"):
                status_code = client.request(method, path, json={}).status_code
                assert status_code not in (401, 500), (role, path)
                assert (status_code == 403) == (ROLES.index(role) < ROLES.index(required_role)), (role, path)


def test_every_change_needs_the_csrf_token_and_the_own_origin(clients, routes):
    other_token = clients["viewer"].headers["X-CSRF-Token"]
    for method, path, _ in routes:
        for headers in {"X-CSRF-Token": None}, {"X-CSRF-Token": other_token}, {"Origin": "http://other.test"}:
            if method != "GET":
                assert clients["engineer"].request(method, path, json={}, headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("host", "status_code"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("Console.test", 200),
        ("other.test", 400),
        ("localhost.other.test", 400),
        ("other.test@localhost", 400),
        ("localhost/a", 400),
        ("localhost:a", 400),
    ],
)
def test_host_header_must_name_the_box(clients, host, status_code):
    client = clients["viewer"]
    cookie = "; ".join(f"{name}={value}" for name, value in client.cookies.items())
    assert client.get("/api/session", headers={"Host": host, "Cookie": cookie}).status_code == status_code


def test_large_body_is_refused_with_and_without_a_length(url):
    client, headers = ConsoleClient(url), {"Content-Type": "application/json"}
    assert client.post("/api/session", data=b" " * 20_000, headers=headers).status_code == 413
    assert client.post("/api/session", data=iter([b" " * 10_000] * 2), headers=headers).status_code == 413


@pytest.mark.parametrize(
    "next_path", ["//other.test", "/\\other.test", "https://other.test", "/\t/other.test"]
)
def test_sign_in_page_never_redirects_to_another_site(clients, next_path):
    assert clients["viewer"].get("/login", params={"next": next_path}).headers["Location"] == "/"


def test_failed_sign_ins_are_limited_per_name(url, state_dir):
    UserStore(state_dir).add_user("bob", "viewer", PASSWORD)
    responses = [
        ConsoleClient(url).post("/api/session", json={"name": "bob", "password": password})
        for password in [*"12345", PASSWORD]
    ]
    assert [response.status_code for response in responses] == [401] * 5 + [429]
    assert 0 < int(responses[-1].headers["Retry-After"]) <= 300
    unknown = ConsoleClient(url).post("/api/session", json={"name": "nobody", "password": PASSWORD})
    assert (unknown.status_code, unknown.text) == (401, responses[0].text)
    assert ConsoleClient(url, "viewer").get_json("/api/session")["role"] == "viewer"


def test_sign_out_revokes_a_copied_cookie(url):
    client, copy = ConsoleClient(url, "viewer"), ConsoleClient(url)
    copy.cookies.update(client.cookies)
    assert copy.get("/api/session").status_code == 200
    assert client.delete("/api/session").status_code == 204
    assert copy.get("/api/session").status_code == 401


def test_users_command_applies_to_open_sessions(url, state_dir):
    name = "Zoë <b>"
    assert run_users(state_dir, "add", name, password=PASSWORD).exit_code == 0
    assert (
        PASSWORD not in (path := UserStore(state_dir).path).read_text() and "$argon2id$" in path.read_text()
    )
    assert path.stat().st_mode & 0o777 == 0o600
    client = ConsoleClient(url, "Zoe\u0308 <b>")
    assert client.get("/api/events/0-pump/clip").status_code == 403
    run_users(state_dir, "role", name, "operator")
    assert {"name": name, "role": "operator"} in json.loads(run_users(state_dir, "list", "--json").stdout)
    assert client.get("/api/events/0-pump/clip").status_code == 404
    run_users(state_dir, "password", name, password="another password\r\n")
    assert client.get("/api/session").status_code == 401
    client = ConsoleClient(url, name, "another password")
    run_users(state_dir, "remove", name)
    assert client.get("/api/session").status_code == 401


@pytest.mark.parametrize(
    ("arguments", "password", "expected"),
    [
        (["add", "carol"], "short", "has 5 characters"),
        (["add", "carol"], "", "has 0 characters"),
        (["add", "a\x1b[2J"], PASSWORD, "printable"),
        (["add", "viewer"], PASSWORD, "exists"),
        (["remove", "carol"], None, "no user 'carol'"),
    ],
)
def test_invalid_user_changes_nothing(state_dir, arguments, password, expected):
    content = UserStore(state_dir).path.read_bytes()
    result = run_users(state_dir, *arguments, password=password)
    assert result.exit_code == 1 and expected in result.output
    assert UserStore(state_dir).path.read_bytes() == content


def test_console_is_off_without_a_user(tmp_path):
    result = subprocess.run([*EDGE_ASD_COMMAND, "web", "--state", tmp_path], capture_output=True, text=True)
    assert result.returncode == ConfigError.exit_code and "users add" in result.stderr


def test_stopped_daemon_is_stale_and_refuses_commands(clients):
    overview = clients["viewer"].get_json("/api/machines")
    assert not overview["daemon"]["running"]
    assert [(item["attention"], item["stale"], item["score"]) for item in overview["machines"]] == [
        ("no_data", True, None)
    ]
    assert clients["viewer"].get_json("/api/machines/pump/live")["stale"]
    assert clients["operator"].post("/api/machines/pump/shelve", json={"duration_s": 60}).status_code == 503
    assert clients["viewer"].get_json("/api/events")["total"] == 1


def test_host_beyond_loopback_gets_a_lasting_self_signed_certificate(tmp_path):
    (tmp_path / "web").mkdir()

    def read_certificate(url):
        config = parse_config(f"state_dir: {tmp_path}\nweb: {{host: 0.0.0.0, url: '{url}'}}".encode())
        assert config.web.uses_tls
        path, _ = prepare_certificate(config)
        assert path.stat().st_mode & 0o777 == 0o600
        return path.read_bytes()

    assert (
        read_certificate("https://a.test")
        == read_certificate("https://a.test")
        != read_certificate("https://b.test")
    )
    (tmp_path / "config.yaml").write_text("web: {cert_file: web/self-signed.pem}")
    add_users(tmp_path / "state")
    with start_process("web", "--config", tmp_path / "config.yaml") as (_, port):
        client = ConsoleClient(f"https://localhost:{port}", "viewer", verify=tmp_path / "web/self-signed.pem")
        assert [cookie.secure for cookie in client.cookies] == [True]
        with pytest.raises(requests.ConnectionError):
            ConsoleClient(f"http://localhost:{port}").get("/login")


def test_configured_certificate_takes_its_key_from_the_credential(tmp_path, monkeypatch):
    certificate = trustme.CA().issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    config = parse_config(f"web: {{cert_file: {tmp_path}/cert.pem}}".encode())
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    with pytest.raises(ConfigError, match=r"web\.cert_file .* is unusable"):
        prepare_certificate(config)
    certificate.private_key_pem.write_to_path(tmp_path / "web-key")
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*prepare_certificate(config))


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ("{}", None),
        ("{url: 'HTTPS://Box.test:443/'}", "https://box.test/events/a%20b"),
        ("{host: '2001:db8::1', port: 1}", "https://[2001:db8::1]:1/events/a%20b"),
    ],
)
def test_event_link_needs_an_address(section, expected):
    assert parse_config(f"web: {section}".encode()).web.build_event_url("a b") == expected


@pytest.mark.parametrize(
    "section", ["{host: box}", "{url: box}", "{url: 'https://box/a'}", "{host: 0.0.0.0, url: 'http://box'}"]
)
def test_invalid_web_section_is_rejected(section):
    with pytest.raises(ConfigError, match="web"):
        parse_config(f"web: {section}".encode())


def test_init_sets_up_the_console(tmp_path):
    master_fd, slave_fd = pty.openpty()
    options = "--device", "card", "--machine", "pump", "--close-channel", "0", "--far-channel", "1"
    command = [*EDGE_ASD_COMMAND, "init", *options, "--config", tmp_path / "config.yaml", "--broker", "none"]
    dialog = [("Display", ""), ("Location", ""), ("console?", "y"), ("first user", "alice")]
    dialog += [("Password", PASSWORD), ("Repeat", PASSWORD), ("other computers", "y")]
    terminal = {"stdin": slave_fd, "stdout": slave_fd, "stderr": slave_fd}
    with subprocess.Popen(command, start_new_session=True, **terminal) as process:
        os.close(slave_fd)
        for prompt, answer in dialog:  # A hidden prompt discards earlier input.
            output = b""
            while prompt.encode() not in output:
                output += os.read(master_fd, 4096)
            os.write(master_fd, f"{answer}\n".encode())
    os.close(master_fd)
    config = load_config(tmp_path / "config.yaml")
    user = UserStore(config.state_dir).get_user("alice")
    assert (process.returncode, config.web.host, user.role) == (0, "0.0.0.0", "engineer")
    assert verify_password(user, PASSWORD)


def test_daemon_loads_no_module_of_the_console():
    code = "import sys, edge_asd.cli.run, edge_asd.daemon.live; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"argon2", "edge_asd_calibration.web", "fastapi", "starlette", "uvicorn"} & set(modules)
