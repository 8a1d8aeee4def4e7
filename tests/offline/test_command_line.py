import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
from rich.text import Text

from edge_asd.cli import main
from edge_asd.cli.output import print_table
from edge_asd.errors import EdgeAsdError
from tests.fixtures.daemon import DaemonProcess

MANUAL_PATH = Path(__file__).parents[2] / "docs/commands.md"
NUMERIC_MODULES = {"numpy", "scipy", "onnxruntime", "soundfile", "soxr", "matplotlib", "torch"}
IMPORT_PROBE = f"""
import atexit, sys
atexit.register(lambda: print("loaded:", *sorted({NUMERIC_MODULES} & sys.modules.keys()), file=sys.stderr))
from edge_asd.cli import main
main()
"""


def run_without_numeric_imports(*arguments):
    process = subprocess.run([sys.executable, "-c", IMPORT_PROBE, *arguments], capture_output=True, text=True)
    assert process.stderr.endswith("loaded:\n"), process.stderr
    return process


def test_help_imports_no_numeric_library():
    assert re.search(r"\n  score +Score recordings", run_without_numeric_imports("--help").stdout)


def test_blas_thread_limit_is_set_before_a_command_imports_numpy():
    probe = """
import os, sys
def print_limit(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        print("limit:", os.environ.get("OPENBLAS_NUM_THREADS"), file=sys.stderr)
sys.addaudithook(print_limit)
from edge_asd.cli import main
main()
"""
    env = {name: value for name, value in os.environ.items() if name != "OPENBLAS_NUM_THREADS"}
    command = [sys.executable, "-c", probe, "score", "--help"]
    assert subprocess.run(command, env=env, capture_output=True, text=True).stderr == "limit: 1\n"


@pytest.mark.parametrize("terminal_type", ["xterm", "dumb"])
def test_piped_table_has_no_markup_color_or_truncation(capsys, monkeypatch, terminal_type):
    monkeypatch.setenv("TERM", terminal_type)
    monkeypatch.setenv("COLUMNS", "40")
    long_text = "[red]a[/red] :smile: " * 30 + "end"
    print_table([("NAME", "DETAIL"), ("泵", long_text), (Text("alarm", "red"), "")])
    assert capsys.readouterr().out.splitlines() == ["NAME   DETAIL", f"泵     {long_text}", "alarm"]


def test_status_imports_no_numeric_library(site, tmp_path):
    assert "machine" in run_without_numeric_imports("status", "--state", site.state).stdout
    with DaemonProcess(tmp_path, machines=[{"id": "pump", "device": "hw:CARD=absent"}]) as daemon:
        daemon.start().wait_for_log("health")
        assert "pump" in run_without_numeric_imports("status", "--config", daemon.config_path).stdout


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("edge-asd sco", ["score"]),
        ("edge-asd calibrate no", ["normal", "noise"]),
        ("edge-asd report --si", ["--since"]),
        ("edge-asd score --config c.yaml --machine pu", ["pump-1"]),
    ],
)
def test_bash_completion(tmp_path, command_line, expected):
    (tmp_path / "c.yaml").write_text("machines: [{id: pump-1}, {id: fan}]")
    [setup] = re.findall(r"eval .*bash_source.*\"", MANUAL_PATH.read_text())
    script = f"""{setup}; COMP_WORDS=({command_line}); COMP_CWORD={len(command_line.split()) - 1}
        _edge_asd_completion edge-asd; echo "${{COMPREPLY[@]}}" """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    process = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert process.stdout.split() == expected, process.stderr


def test_manual_lists_every_command_and_exit_status():
    def collect_exit_codes(error_type):
        return {error_type.exit_code}.union(*map(collect_exit_codes, error_type.__subclasses__()))

    context, manual = click.Context(main), MANUAL_PATH.read_text()
    for name in main.list_commands(context):
        command = main.get_command(context, name)
        assert command.name == name and command.help
        assert f"`{name}" in manual
    for status in {0, click.UsageError.exit_code} | collect_exit_codes(EdgeAsdError):
        assert f"\n| {status} |" in manual


def test_invalid_config_prints_one_message_and_exits_78(cli, site, tmp_path):
    (tmp_path / "c.yaml").write_text("alarm:\n  on_dealy_s: 3\n")
    stderr = cli("score", site.fault, "--config", tmp_path / "c.yaml", status=78).stderr
    assert stderr.endswith("line 2: unknown key alarm.on_dealy_s. Did you mean on_delay_s?\n")


def test_demo_alarms_only_on_the_fault_and_keeps_its_files(cli, tmp_path):
    (tmp_path / "plant.yaml").write_text("the demo: must not read this")
    env = os.environ | {"EDGE_ASD_CONFIG": "plant.yaml", "FORCE_COLOR": "1", "TERM": "xterm"}
    command = [sys.executable, "-m", "edge_asd", "demo", "--keep", "kept"]
    process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    expected_captions = ["door slams", "No alarm", "begins to fail", "ALARM", "replaced", "alarm clears"]
    assert re.findall("|".join(expected_captions), process.stdout) == expected_captions
    assert process.stdout.count("█") > 1000  # The chart is redrawn for every window.
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept", "plant.yaml"]
    assert shlex.split(process.stdout.rpartition("Next: ")[2])[1:3] == ["score", "kept/fault.wav"]
    result = cli("report", "--state", tmp_path / "kept/state", "--out", tmp_path / "r.html", "--json")
    assert json.loads(result.stdout)["clips"] == 1
    assert "not empty" in cli("demo", "--keep", tmp_path / "kept", status=2).stderr
