"""Tests of the README commands, the manual's links and the installed package."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
README_COMMANDS = [
    line.split("  #")[0].strip()
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    for line in block.splitlines()
]


def run_shell(command, directory, **environment):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    process = subprocess.run(
        command,
        shell=True,
        cwd=directory,
        env=os.environ | {"PATH": path} | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, f"{command}\n{process.stdout}\n{process.stderr}"
    return process.stdout


def test_readme_commands_succeed_in_order(tmp_path):
    """Commands that need a sound card and systemd are covered by the service tests."""
    outputs = {
        command: run_shell(command, tmp_path)
        for command in README_COMMANDS
        if command.startswith("edge-asd ")
    }
    assert len(outputs) >= 4
    assert "alarm at" in next(text for command, text in outputs.items() if " score " in command)
    assert (tmp_path / "report.html").stat().st_size > 10_000
    assert all(
        os.access(ROOT / command.split()[0], os.X_OK)
        for command in README_COMMANDS
        if command.startswith("scripts/")
    )


def test_manual_links_resolve():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text(), re.M)
                assert anchor in {
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                }, page.name
    assert all(f"docs/{page.name}" in pages[0].read_text() for page in pages[1:])


def test_git_install_runs_outside_the_checkout_without_torch(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("the source tree is not a git clone")
    site_dir = tmp_path / "site"
    run_shell(
        f"python -m pip install --quiet --no-deps --no-compile --target {site_dir} git+{ROOT.as_uri()}",
        tmp_path,
    )
    (site_dir / "torch.py").write_text("raise ImportError('the runtime must not need torch')")
    assert str(site_dir) in run_shell(
        "python -c 'import edge_asd; print(edge_asd.__file__)'", tmp_path, PYTHONPATH=str(site_dir)
    )
    assert (
        "alarm"
        in run_shell(
            f"{site_dir}/bin/edge-asd demo --report report.html",
            tmp_path,
            PYTHONPATH=str(site_dir),
        ).lower()
    )
