"""The runner behind `make test-gpu`, on sample tests that need no GPU."""

import json
import os
import runpy
import subprocess
import sys
from textwrap import dedent

import psutil
import pytest

from support.servers import ROOT, wait_until

SCRIPTS = ROOT / "scripts" / "gpu"
HANGS_BESIDE_A_DAEMON = """
    import pathlib, subprocess, time, pytest

    def test_first(): pass

    @pytest.mark.timeout(0)
    def test_hangs():
        daemon = subprocess.Popen(["sleep", "100"], start_new_session=True)
        pathlib.Path(__file__).with_name("pid").write_text(str(daemon.pid))
        time.sleep(100)

    def test_last(): pass
"""


@pytest.fixture
def start(tmp_path, cleanup):
    """With `on_gpu`, a stand-in describes the machine, and the benchmark is left out."""

    def start(tests, *flags, on_gpu=False):
        sample = tmp_path / "test_sample.py"
        sample.write_text(dedent(tests))
        stand_in = """
            import check
            check.Check.describe_machine = check.Check.run_bench = lambda *_: True
            raise SystemExit(check.main())
        """
        program = ["-c", dedent(stand_in)] if on_gpu else ["check.py"]
        command = [sys.executable, *program, tmp_path, "--no-kit", *flags, "--tests", sample]
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        process = cleanup.enter_context(subprocess.Popen(command, cwd=SCRIPTS, env=env))
        cleanup.callback(process.terminate)
        return process

    return start


def failure_report(process, folder):
    assert process.wait() == 1
    report = json.loads((folder / "report.json").read_text())
    assert report["exit_status"] == 1
    return report


def outcomes(report):
    return {name.split("::test_")[1]: test["outcome"] for name, test in report["tests"].items()}


def test_bad_tests_stop_neither_the_other_tests_nor_the_benchmark(start, tmp_path):
    tests = """
        import os, sys, time, pytest
        from unittest.mock import Mock

        def test_fails(): assert 1 == 2
        def test_fails_in_teardown(request): request.addfinalizer(lambda: 1 / 0)
        def test_crashes(): os._exit(0)

        @pytest.mark.timeout(1)
        def test_hangs(): time.sleep(100)

        def test_breaks_cuda():
            sys.modules["torch"] = Mock(**{"cuda.synchronize.side_effect": RuntimeError})
            raise RuntimeError("an illegal memory access")

        def test_has_a_new_process(): assert "torch" not in sys.modules
        def test_skips(): pytest.skip()
    """
    report = failure_report(start(tests, "--cpu", "--size", "2MiB", "--rounds", "1"), tmp_path)
    assert outcomes(report) == {
        "fails": "failed",
        "fails_in_teardown": "failed",
        "crashes": "crashed or hung",
        "hangs": "crashed or hung",
        "breaks_cuda": "failed",
        "has_a_new_process": "passed",
        "skips": "skipped",
    }
    assert len(report["problems"]) == 5
    assert report["bench"]["size_bytes"] == 2 << 20


def test_it_fails_without_a_gpu(start, tmp_path):
    report = failure_report(start("def test_passes(): pass"), tmp_path)
    assert "no GPU" in report["problems"][0]


def test_skipping_every_test_passes_only_in_a_rehearsal(start, tmp_path):
    tests = "import pytest\ndef test_skips(): pytest.skip()"
    report = failure_report(start(tests, on_gpu=True), tmp_path)
    assert "every test was skipped" in report["problems"][0]
    assert start(tests, "--cpu", on_gpu=True).wait() == 0


@pytest.mark.parametrize("ending", ["ran out of time", "interrupted"])
def test_a_hang_leaves_results_and_no_process(start, tmp_path, ending):
    budget = "100" if ending == "interrupted" else "8"
    process, pid = start(HANGS_BESIDE_A_DAEMON, "--budget", budget, on_gpu=True), tmp_path / "pid"
    wait_until(lambda: pid.exists() and pid.read_text())
    if ending == "interrupted":
        process.terminate()
    report = failure_report(process, tmp_path)
    assert outcomes(report) == {"first": "passed", "hangs": "crashed or hung", "last": "not run"}
    assert ending in report["problems"][-1]
    assert not psutil.pid_exists(int(pid.read_text()))


def test_the_size_limit_counts_the_kit_and_what_git_does_not_ignore(tmp_path):
    kit = runpy.run_path(str(SCRIPTS / "kit.py"))
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text("kit/\nignored\n")
    (tmp_path / "kit").mkdir()

    def check_size_with(name, mebibytes):
        with (tmp_path / name).open("wb") as file:
            file.truncate(mebibytes << 20)
        kit["check_size"](tmp_path, tmp_path / "kit")

    check_size_with("ignored", 70)
    check_size_with("kit/wheel", 40)
    with pytest.raises(kit["KitError"], match=r"tree is 30\.0 MiB and the kit 40\.0 MiB"):
        check_size_with("untracked", 30)
