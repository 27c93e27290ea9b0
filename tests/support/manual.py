"""The manual's commands and programs, so that tests can run them with this machine's addresses."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from support.servers import ROOT, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOCKET = "unix:///run/kvstore/kvstore.sock"
PAGES = ["README.md", *sorted(f"docs/{each.name}" for each in ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def commands(block):
    """A command goes on over a backslash, an open quote or a here-document."""
    command = ""
    for line in block.splitlines(keepends=True):
        command += line
        if not (line.endswith("\\\n") or command.count("EOF") == 1):
            with suppress(ValueError):
                if shlex.split(command, comments=True):
                    yield command.strip()
                command = ""
    assert not command, command


def commands_of(program, pages=PAGES):
    """Each one's arguments."""
    found = (each for page in pages for block in blocks(page, "sh") for each in commands(block))
    return [
        shlex.split(each.replace("\\\n", ""), comments=True)[len(program.split()) :]
        for each in found
        if each.startswith(f"{program} ")
    ]


class Shell:
    """One user's terminals. `names` maps the manual's placeholders to what stands for them here."""

    def __init__(self, folder, names, **variables):
        self.folder, self.names = folder, dict(names)
        self.env = os.environ | {"MODEL": MODEL, "XDG_RUNTIME_DIR": str(folder)} | variables
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"

    def localize(self, text):
        names = "|".join(map(re.escape, sorted(self.names, key=len, reverse=True)))
        return re.sub(names, lambda match: str(self.names[match[0]]), text)

    def run(self, command):
        """Its output. It must succeed."""
        if command.startswith("export "):
            self.env.update([self.localize(command).removeprefix("export ").split("=", 1)])
            return ""
        return self._finish(["bash", "-eo", "pipefail", "-c", self.localize(command)])

    def run_python(self, program):
        return self._finish([sys.executable, "-c", self.localize(program)])

    @contextmanager
    def serving(self, command, ready):
        """Runs a server until its log says `ready`, and stops it afterwards with Ctrl-C."""
        log = self.folder / f"server-{len(list(self.folder.glob('server-*')))}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["bash", "-c", f"exec {self.localize(command)}"],
                cwd=self.folder,
                env=self.env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            wait_until(lambda: ready in log.read_text() or process.poll() is not None, 600)
            assert process.poll() is None, log.read_text()[-8000:]
            yield
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(60)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _finish(self, arguments):
        done = subprocess.run(
            arguments, cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{arguments[-1]}\n{done.stdout}\n{done.stderr}"
        return done.stdout
