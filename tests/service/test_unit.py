"""Checks the unit and the install script with systemd-analyze and under a private systemd."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil
import pytest

from tests.fixtures.broker import Broker, find_free_port, wait_until
from tests.fixtures.console import PASSWORD, ConsoleClient, is_listening

ROOT = Path(__file__).parents[2]
UNIT_PATH = ROOT / "systemd/edge-asd.service"

pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")

# A stub for `python3 -m venv` and pip, unless EDGE_ASD_WHEELS names a directory of wheels to install.
# It bind-mounts this interpreter and this checkout where the sandboxed service can read them.
PYTHON_STUB = f"""#!/bin/sh -e
mkdir -p $3/bin $3/python $3/packages $3/source
cd $3
mount --bind "{sys.base_prefix}" python
mount --bind "{sysconfig.get_path("purelib")}" packages
mount --bind "{ROOT}" source
ln -s /bin/true bin/pip
printf '#!/bin/sh\\necho "$@" >%s\\n' $3/python-arguments >bin/python
chmod 755 bin/python
cat >bin/edge-asd <<END
#!/bin/sh
export PYTHONHOME=$3/python LD_LIBRARY_PATH=$3/python/lib
export PYTHONPATH=$3/source:$3/source/calibration:$3/packages
exec $3/python/bin/python{sysconfig.get_python_version()} -m edge_asd "\\$@"
END
chmod 755 bin/edge-asd
"""


def run_systemd_analyze(*arguments):
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("source_path", [UNIT_PATH, UNIT_PATH.with_stem("edge-asd-web")])
def test_unit_passes_systemd_verification_and_exposure_limit(tmp_path, source_path):
    (unit_path := tmp_path / source_path.name).write_text(
        source_path.read_text().replace("/opt/edge-asd/bin/edge-asd", "/bin/true")
    )
    result = run_systemd_analyze("verify", unit_path)
    assert (result.returncode, result.stderr) == (0, "")
    exposure = re.search(
        r"exposure level .*: ([\d.]+)", run_systemd_analyze("security", "--offline=true", source_path).stdout
    )
    assert float(exposure[1]) <= 3.0


def test_unit_does_not_hide_devices_or_card_names():
    """A virtual card is not a character device, so the test with a running unit cannot verify this."""
    report = json.loads(run_systemd_analyze("security", "--offline=true", "--json=short", UNIT_PATH).stdout)
    is_enabled = {check["json_field"]: check["set"] for check in report}
    assert not any(
        is_enabled[name] for name in ("PrivateDevices", "ProtectClock", "DeviceAllow", "ProcSubset")
    )


def test_only_tensorrt_is_linked_from_the_system_packages(tmp_path):
    """JetPack installs it under /usr/lib/python3.X/dist-packages, where Debian's Python searches."""
    python, prefix = tmp_path / "venv/bin/python", tmp_path / "usr"

    def run_python(*arguments):
        return subprocess.run([python, "-I", *arguments], capture_output=True, text=True, check=True).stdout

    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    assert run_python(ROOT / "systemd/link_tensorrt.py", prefix) == ""
    version = run_python("-c", "import sysconfig; print(sysconfig.get_python_version())").strip()
    for name in "tensorrt", "tensorrt-10.3.0.dist-info", "numpy":
        (package := prefix / f"lib/python{version}/dist-packages/{name}").mkdir(parents=True)
        (package / "__init__.py").write_text("__version__ = '10.3.0'")
    for _ in range(2):  # An installation and an upgrade.
        assert "Linked TensorRT" in run_python(ROOT / "systemd/link_tensorrt.py", prefix)
        assert run_python("-c", "import tensorrt; print(tensorrt.__version__)") == "10.3.0\n"
    assert [path.name for path in tmp_path.glob("venv/lib/*/site-packages/*")] == ["tensorrt"]


@pytest.fixture
def broker(tmp_path):
    """A broker with a second listener that requires a password."""
    password_path, port = tmp_path / "users", find_free_port()
    password_path.touch(0o600)
    subprocess.run(["mosquitto_passwd", "-b", password_path, "box", "s3cret"], check=True)
    with Broker(tmp_path, f"listener {port} 127.0.0.1\npassword_file {password_path}") as broker:
        broker.authenticated_port = port
        yield broker


@pytest.fixture
def card(sound_cards):
    return sound_cards.add_card("vmic")


@pytest.fixture
def run_shell(tmp_path, card):
    """A function that runs a shell command as root in the namespaces of a private systemd."""
    unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    probe_command = (
        "mount -t cgroup2 none /sys/fs/cgroup && test -w /sys/fs/cgroup && grep -q overlay /proc/filesystems"
    )
    if os.geteuid() or subprocess.run([*unshare, "sh", "-c", probe_command]).returncode:
        pytest.skip("a private systemd needs root, namespaces, overlays and control groups")
    cgroup = f"edge-asd-test-{os.getpid()}"
    env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
    unshare_process = psutil.Popen(
        [*unshare, ROOT / "tests/fixtures/systemd.sh", tmp_path, card.path, cgroup], env=env
    )

    def run_in_namespace(command, check=True):
        nsenter = ["nsenter", "--target", str(init.pid), "--mount", "--pid", "sh", "-ec", command]
        result = subprocess.run(nsenter, env=env, capture_output=True, text=True)
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip() if check else result.returncode

    try:
        (init,) = wait_until(unshare_process.children)
        wait_until(lambda: Path(f"/proc/{init.pid}/root/run/manager/systemd/private").exists())
        run_in_namespace("chmod 777 /run/manager/systemd/notify")  # The mode under a system manager.
        yield run_in_namespace
        print(run_in_namespace("journalctl --no-pager -o cat"))
    finally:
        for process in unshare_process.children():
            process.kill()  # The kernel then kills all processes in its PID namespace.
        unshare_process.wait()
        cleanup_command = (
            f"mount -t cgroup2 none /sys/fs/cgroup; find /sys/fs/cgroup/{cgroup} -depth -type d -delete"
        )
        subprocess.run([*unshare, "sh", "-c", cleanup_command])


def check_console_unit(run_shell):
    """The console is off without a user. With one, it reaches the daemon and cannot write its state."""
    port = find_free_port()
    run_shell(f"sed -i '1s/^{{/{{web: {{port: {port}}}, /' /etc/edge-asd/config.yaml")
    run_shell("systemctl start edge-asd-web")
    assert run_shell("systemctl show edge-asd-web --value -p ConditionResult") == "no"
    run_shell(f"echo '{PASSWORD}' | edge-asd users add alice --role engineer; systemctl start edge-asd-web")
    wait_until(lambda: is_listening(port))
    client = ConsoleClient(f"http://127.0.0.1:{port}", "alice")
    assert client.get_json("/api/machines")["daemon"]["running"]
    assert client.get_json("/api/machines/pump/trend")["health"]
    assert client.get("/api/backup").content.startswith(b"PK")
    pid = run_shell("systemctl show edge-asd-web --value -p MainPID")
    assert run_shell(f"stat -c %U /proc/{pid}") == "edge-asd"
    assert run_shell(f"test -w /proc/{pid}/root/var/lib/edge-asd/history.db", check=False)
    run_shell("systemctl stop edge-asd-web")


def test_installed_service_captures_and_alarms_under_systemd(
    run_shell, card, daemon, broker, subscriber, tmp_path, normal_audio, faulty_audio
):
    def get_unit_property(name):
        return run_shell(f"systemctl show edge-asd --value -p {name}")

    if wheel_directory := os.environ.get("EDGE_ASD_WHEELS"):
        run_shell(f"{ROOT}/systemd/install.sh {wheel_directory}")
    else:
        (python_stub_path := tmp_path / "python").write_text(PYTHON_STUB)
        python_stub_path.chmod(0o755)
        run_shell(f"PYTHON={python_stub_path} {ROOT}/systemd/install.sh")
        assert run_shell("cat /opt/edge-asd/python-arguments") == str(ROOT / "systemd/link_tensorrt.py")
    # There is no GPU, so a script records the privileges that NVIDIA's helper gets.
    (helper_path := tmp_path / "nvidia-modprobe").write_text(
        "#!/bin/sh\n{ echo $@; id -u; grep NoNewPrivs /proc/self/status; } >/opt/modprobe.log"
    )
    run_shell(f"install {helper_path} /usr/local/bin")
    (alsa_config_path := tmp_path / "card.conf").write_text(
        Path(daemon.env["ALSA_CONFIG_PATH"]).read_text().replace(str(card.path), "/dev/snd/pcmC0D0c")
    )
    daemon.write_config(mqtt={"host": "127.0.0.1", "port": broker.authenticated_port, "username": "box"})
    run_shell("umask 077; echo s3cret >/etc/edge-asd/mqtt-password")
    run_shell(f"cp {alsa_config_path} /etc/asound.conf; cp {daemon.config_path} /etc/edge-asd/config.yaml")
    run_shell(f"cp -r {daemon.state_dir}/banks /var/lib/edge-asd; chown -R edge-asd: /var/lib/edge-asd")

    card.play_audio(normal_audio, speed=20, loop=True)
    run_shell("systemctl start edge-asd")
    subscriber.wait_for_payload("/health", ok=True)
    assert run_shell("cat /opt/modprobe.log").split() == ["-u", "-c", "0", "0", "NoNewPrivs:", "0"]
    main_pid = get_unit_property("MainPID")
    assert run_shell(f"stat -c %U /proc/{main_pid}") == "edge-asd"
    assert re.search(r"NoNewPrivs:\s1\nSeccomp:\s2", run_shell(f"cat /proc/{main_pid}/status"))
    wait_until(lambda: "health ok: 1" in get_unit_property("StatusText"))
    check_console_unit(run_shell)

    # A refit in the sandbox, requested through the socket.
    run_shell("edge-asd calibrate normal --minutes 0.5")
    assert run_shell("setpriv --reuid nobody --regid nogroup --clear-groups edge-asd status", check=False)
    card.play_audio(faulty_audio, speed=20, loop=True)
    subscriber.wait_for_payload("/alarm", active=True)
    run_shell("systemctl reload edge-asd")
    wait_until(
        lambda: "Reloading" in run_shell("journalctl -o cat") and get_unit_property("ActiveState") == "active"
    )
    assert "pump: " in run_shell("journalctl -o cat -p warning")
    assert "s3cret" not in run_shell("journalctl -o cat")
    assert get_unit_property("MainPID") == main_pid

    run_shell("echo 'mqt: {}' >/etc/edge-asd/config.yaml")
    assert run_shell("systemctl reload edge-asd", check=False)
    assert get_unit_property("ActiveState") == "active"
    start_s = time.monotonic()
    run_shell("systemctl stop edge-asd")
    assert time.monotonic() - start_s < 5
    assert get_unit_property("Result") == "success"

    assert run_shell("systemctl start edge-asd", check=False)
    assert get_unit_property("ExecMainStatus") == "78"
    assert get_unit_property("SubState") == "failed"  # Not "auto-restart".
