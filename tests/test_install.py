"""What the first `make` says on a machine that lacks something."""

import os
import shutil
import subprocess

import pytest

from support.servers import ROOT


@pytest.fixture
def run(scratch):
    """Runs a script in a copy of the tree, with these stand-ins first on PATH."""
    for folder in ("scripts", "requirements"):
        shutil.copytree(ROOT / folder, scratch / folder)
    (scratch / "bin").mkdir()

    def run(*command, variables=None, **programs):
        for name, body in programs.items():
            (path := scratch / "bin" / name.replace("_", "-")).write_text(f"#!/bin/sh\n{body}\n")
            path.chmod(0o755)
        env = {"PATH": f"{scratch}/bin{os.pathsep}{os.environ['PATH']}"} | (variables or {})
        return subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)

    return run


def python(release, fails_on):
    return f'case "$2" in *{fails_on}*) exit 1;; *print*) echo {release};; esac'


@pytest.mark.parametrize(
    ("programs", "words"),
    [
        ({"mine": python("3.10", "sys.exit")}, "needs Python 3.11 or later, and mine is 3.10"),
        ({"mine": python("3.12", "ensurepip")}, "install python3.12-venv"),
        ({}, "mine is missing"),
        ({"uname": "echo Darwin"}, "runs only on Linux, and this is Darwin"),
    ],
)
def test_it_names_what_is_wrong_and_leaves_no_environment(run, scratch, programs, words):
    done = run("scripts/install-venv", variables={"PYTHON": "mine"}, **programs)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert words in done.stderr
    assert not (scratch / ".venv").exists()


@pytest.mark.parametrize(("version", "status"), [("6.0.16", 1), ("7.0.15", 0), ("10.2.0", 0)])
def test_only_an_old_redis_is_refused(run, version, status):
    failing = dict.fromkeys(("micromamba", "apt_get"), "exit 1")
    redis = f"echo Redis server v={version} sha=0"
    done = run("scripts/install-tool", "redis-server", redis_server=redis, **failing)
    assert done.returncode == status
    assert ("is 6.0.16, and kvstore needs 7 or later" in done.stderr) == bool(status)
