"""Replays a Dockerfile in a folder, on a new Python environment in place of its base image."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from support.servers import ROOT

IS_ROOT = os.geteuid() == 0
SYSTEM_PATH = "/usr/bin:/bin"
# The folders that the Dockerfiles write to.
_IMAGE_PATH = re.compile(r"(?<![\w.-])/(?=build\b|opt/|run/kvstore|etc/kvstore|var/lib/kvstore)")


@dataclass
class Image:
    root: Path
    env: dict
    user: str = "0:0"
    entrypoint: list = field(default_factory=list)
    cmd: list = field(default_factory=list)

    def localize(self, text):
        return _IMAGE_PATH.sub(f"{self.root}/", text)


def as_user(uid, gid, groups=()):
    """A prefix that runs a command with these ids and no capabilities, if we may choose."""
    if not IS_ROOT:
        return []
    joined = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    dropped = ["--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
    return [shutil.which("setpriv"), f"--reuid={uid}", f"--regid={gid}", joined, *dropped]


def build(dockerfile, folder):
    base_env = _bare_python(folder)
    image, stages, stage = None, {}, None
    for instruction, text in instructions(dockerfile):
        match instruction:
            case "FROM":
                if image:
                    stages[stage] = image.root.rename(folder / stage)
                stage = text.split()[-1]
                image = Image(folder / "root", dict(base_env))
                for name in ("opt", "run", "etc", "var/lib"):
                    (image.root / name).mkdir(parents=True)
            case "COPY":
                _copy(image, text.split(), stages)
            case "RUN":
                # The user's variables say where pip finds packages.
                ours = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
                script = image.localize(text)
                subprocess.run(["sh", "-ec", script], env=ours | image.env, cwd=folder, check=True)
            case "ENV":
                name, value = text.split("=", 1)
                image.env[name] = value.replace("$PATH", image.env["PATH"])
            case "USER":
                image.user = text
            case "ENTRYPOINT" | "CMD":
                setattr(image, instruction.lower(), json.loads(text))
            case _:
                assert instruction == "ARG", f"{instruction} cannot be replayed"
    return image


def instructions(dockerfile):
    text = re.sub(r"(?m)^#.*\n", "", dockerfile.read_text()).replace("\\\n", " ")
    return [line.split(" ", 1) for line in text.splitlines() if line]


def _copy(image, words, stages):
    *sources, target = words
    target, context = Path(image.localize(target)), ROOT
    assert target.is_relative_to(image.root)
    if sources[0].startswith("--from="):
        context = stages[sources.pop(0).removeprefix("--from=")]
    else:
        ignore = (ROOT / ".dockerignore").read_text().splitlines()
        for source in sources:
            assert f"!{source.split('/')[0]}" in ignore, f".dockerignore leaves out {source}"
    for source in (context / name.lstrip("/") for name in sources):
        if source.is_dir():
            skip = shutil.ignore_patterns("__pycache__") if context == ROOT else None
            shutil.copytree(source, target, symlinks=True, ignore=skip)
        else:
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)


def _bare_python(folder):
    """The variables that select a new environment, which has only pip and is open to any user."""
    python, env = Path(sys._base_executable).resolve(), {}
    if IS_ROOT and not all(parent.stat().st_mode & 0o001 for parent in python.parents):
        # Such as one under root's home.
        home, library = folder / "python", Path(sysconfig.get_path("stdlib"))
        unneeded = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc")
        shutil.copytree(library, home / "lib" / library.name, ignore=unneeded)
        for shared in library.parent.glob("*.so*"):
            shutil.copy(shared, home / "lib")
        (home / "bin").mkdir()
        python, env = shutil.copy(python, home / "bin"), {"LD_LIBRARY_PATH": str(home / "lib")}
    subprocess.run([python, "-m", "venv", folder / "base"], env=env, check=True)
    return env | {"PATH": f"{folder}/base/bin:{SYSTEM_PATH}"}
