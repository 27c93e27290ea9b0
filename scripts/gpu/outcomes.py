"""A pytest plugin that saves each outcome at once, so that a crash or a hang loses none.

A later run with the same file takes only the tests that have not started yet.
"""

import json
import sys
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="A JSON file of outcomes, by test.")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config.getoption("outcomes")))


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tests: dict[str, dict[str, Any]] = json.loads(path.read_text())

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            self._tests.setdefault(item.nodeid, {"outcome": "not run", "seconds": 0})
        items[:] = [item for item in items if self._tests[item.nodeid]["outcome"] == "not run"]
        self._save()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._tests[report.nodeid] = {"outcome": report.outcome, "detail": _detail(report)}

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._tests[nodeid]["outcome"] = "crashed or hung"  # Until a report says otherwise.
        self._save()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Called after a test's setup, its body and its teardown."""
        test = self._tests[report.nodeid]
        test["seconds"] = round(test["seconds"] + report.duration, 3)
        if not report.passed and test["outcome"] != "failed":
            test.update(outcome=report.outcome, detail=_detail(report))
        elif report.when == "teardown" and "detail" not in test:
            test["outcome"] = "passed"
        self._save()

    def pytest_runtest_logfinish(self) -> None:
        if _cuda_is_broken():
            pytest.exit("CUDA is unusable in this process, so the other tests need a new one")

    def _save(self) -> None:
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self._tests))
        partial.replace(self._path)


def _detail(report: pytest.CollectReport | pytest.TestReport) -> str:
    """The reason for a skip, or the end of a traceback."""
    return report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext[-4000:]


def _cuda_is_broken() -> bool:
    """After an error such as an illegal address, every CUDA call in the process fails."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
