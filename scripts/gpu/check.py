"""Runs the CUDA tests and the benchmark, and writes report.json and logs into a folder.

Flags that are not listed here go to `kvstore bench`.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import kit
import processes
from kit import ROOT

HERE = Path(__file__).resolve().parent
# The tests must end within this share of the budget, so that the benchmark always has the rest.
TESTS_SHARE = 0.6
ONE_TEST_SHARE = 0.2


class Check:
    def __init__(self, results: Path, scratch: Path, budget: float, on_cpu: bool) -> None:
        self._results, self._scratch, self._budget, self._on_cpu = results, scratch, budget, on_cpu
        self._started = time.monotonic()
        self.problems: list[str] = []
        self._report: dict[str, Any] = {
            "exit_status": None,
            "problems": self.problems,
            "cpu_rehearsal": on_cpu,
            "seconds": 0,
            "machine": None,
            "tests": None,
            "bench": None,
        }
        results.mkdir(parents=True, exist_ok=True)
        for step in ("machine", "tests", "bench"):
            (results / f"{step}.log").unlink(missing_ok=True)
        self._save()

    def describe_machine(self) -> bool:
        """Whether the tests and the benchmark can run here."""
        machine = self._run_for_json("machine", [str(HERE / "machine.py")])
        if not machine:
            # The last line of a traceback names a package that the host lacks.
            self.problems += (self._results / "machine.log").read_text().strip().splitlines()[-1:]
            return False
        if not machine["versions"]["redis-server"]:
            self.problems.append("redis-server is missing or does not start")
        if not machine["gpus"] and not self._on_cpu:
            self.problems.append("torch finds no GPU: pass --cpu to rehearse without one")
            return False
        return True

    def run_tests(self, paths: list[str]) -> None:
        print("tests: running")
        outcomes = self._scratch / "outcomes.json"
        outcomes.write_text("{}")
        command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *paths]
        command += ["--continue-on-collection-errors", "-p", "outcomes", f"--outcomes={outcomes}"]
        # A signal cannot interrupt a CUDA call, so a thread ends the process of a test that hangs.
        command += ["-p", "pytest_timeout", "--timeout-method=thread"]
        command += [f"--timeout={self._budget * ONE_TEST_SHARE}"]
        deadline, num_started = self._started + self._budget * TESTS_SHARE, 0
        with (self._results / "tests.log").open("w") as log:
            # If pytest ends early, a new one takes the remaining tests.
            while True:
                try:
                    status = processes.run(command, deadline, log)
                finally:
                    tests = self._report["tests"] = json.loads(outcomes.read_text())
                    self._save()
                counts = Counter(test["outcome"] for test in tests.values())
                before, num_started = num_started, len(tests) - counts["not run"]
                if status is None or not counts["not run"] or num_started == before:
                    break
        print("tests:", ", ".join(f"{count} {name}" for name, count in counts.items()) or "none")
        for name, test in tests.items():
            if test["outcome"] not in ("passed", "skipped", "not run"):
                self.problems.append(f"{name} {test['outcome']}")
        self._check_status("tests", status)
        if counts.keys() == {"skipped"} and not self._on_cpu:
            self.problems.append("every test was skipped: see tests.log")

    def run_bench(self, flags: list[str]) -> None:
        command = [
            "-m",
            "kvstore",
            "bench",
            "--json",
            "--device",
            "cpu" if self._on_cpu else "cuda",
        ]
        if bench := self._run_for_json("bench", command + flags):
            for row in bench["results"]:
                ours = f"{row['ours']['median']:.2f} {row['unit']}"
                print(f"  {row['path']}: {ours}, {row['ratio']:.2f}x {row['limit_is']}")
            print(f"  a matmul beside saves: {bench['matmul_beside_saves']['slowdown']:+.1%}")

    def finish(self) -> int:
        status = self._report["exit_status"] = 1 if self.problems else 0
        self._save()
        for problem in self.problems:
            print(f"FAILED: {problem}", file=sys.stderr)
        verdict = "Failed" if status else "Passed"
        where = " as a rehearsal on the CPU" if self._on_cpu else ""
        print(f"{verdict}{where} in {self._report['seconds']} s: {self._results / 'report.json'}")
        return status

    def _run_for_json(self, step: str, arguments: list[str]) -> Any:
        print(f"{step}: running")
        output = self._scratch / f"{step}.json"
        with (self._results / f"{step}.log").open("w") as log, output.open("w") as stdout:
            deadline = self._started + self._budget
            status = processes.run([sys.executable, *arguments], deadline, log, stdout)
            print(output.read_text(), file=log)
        self._check_status(step, status)
        try:
            self._report[step] = json.loads(output.read_text())
        except ValueError:
            if status == 0:
                self.problems.append(f"{step} printed no JSON: see {step}.log")
        self._save()
        return self._report[step]

    def _check_status(self, step: str, status: int | None) -> None:
        if status != 0:
            how = "ran out of time" if status is None else f"ended with status {status}"
            self.problems.append(f"{step} {how}: see {step}.log")

    def _save(self) -> None:
        self._report["seconds"] = round(time.monotonic() - self._started, 1)
        (self._results / "report.json").write_text(json.dumps(self._report, indent=2) + "\n")


def set_environment(scratch: Path, on_cpu: bool) -> None:
    """Set in variables, so that the services which tests start find the same packages."""
    sys.path.insert(0, str(scratch / "site"))
    for name, folders in {
        "PYTHONPATH": [scratch / "site", ROOT, ROOT / "workers", ROOT / "kernels", HERE],
        "PATH": [scratch / "bin"],
    }.items():
        os.environ[name] = os.pathsep.join(filter(None, [*map(str, folders), os.getenv(name)]))
    os.environ.update(
        TMPDIR=str(scratch),
        PYTHONUNBUFFERED="1",
        PYTHONFAULTHANDLER="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",  # The host's own plugins could slow or break the run.
    )
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(ROOT)


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("results", type=Path, help="The folder for report.json and the logs.")
    add("--cpu", action="store_true", help="Rehearse without a GPU. The CUDA tests are skipped.")
    add("--no-kit", action="store_true", help="Use the installed packages and Redis.")
    add("--budget", type=float, default=540, help="Seconds for the whole run (default: 540).")
    add(
        "--tests",
        nargs="+",
        type=os.path.abspath,
        help="Run these, not the CUDA tests.",
    )
    return parser.parse_known_args()


def main() -> int:
    options, bench_flags = parse_arguments()
    tests = options.tests or sorted(map(str, ROOT.glob("tests/test_kernels/test_gpu*.py")))
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kvstore-", ignore_cleanup_errors=True) as directory:
        scratch = Path(directory)
        check = Check(options.results.resolve(), scratch, options.budget, options.cpu)
        try:
            if not options.no_kit:
                kit.unpack(kit.KIT, scratch)
            set_environment(scratch, options.cpu)
            if check.describe_machine():
                check.run_tests(tests)
                check.run_bench(bench_flags)
        except kit.KitError as error:
            check.problems.append(str(error))
        except KeyboardInterrupt:
            check.problems.append("the run was interrupted")
        return check.finish()


if __name__ == "__main__":
    sys.exit(main())
