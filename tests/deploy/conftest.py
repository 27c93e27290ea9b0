import os
import shutil
import tempfile
from pathlib import Path

import pytest

from deploy import images as replay
from deploy.chart import merged, render
from deploy.kubelet import OWN_IDS, Node
from support.servers import ROOT


@pytest.fixture(scope="session", autouse=True)
def open_umask():
    """Containers run as other users, who must be able to read what is made for them."""
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="session")
def workshop():
    folder = Path(tempfile.mkdtemp(prefix="kvdeploy-", dir="/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def images(workshop):
    (workshop / "bin").mkdir()
    valkey = Path(shutil.which("valkey-server")).resolve()
    # Copied with its libraries, since the checkout may be closed to other users.
    shutil.copy(valkey, workshop / "bin")
    if (valkey.parents[1] / "conda-meta").exists():
        shutil.copytree(valkey.parents[1] / "lib", workshop / "lib", symlinks=True)
    engine = replay.build(ROOT / "deploy/Dockerfile.vllm", workshop / "vllm")
    return {
        "kvstore": replay.build(ROOT / "deploy/Dockerfile", workshop / "service"),
        "vllm-kvstore": engine,
        # test_images.py checks that only the base differs, which a replay leaves out.
        "sglang-kvstore": engine,
        "vllm-router": replay.build(ROOT / "deploy/Dockerfile.router", workshop / "router"),
        "valkey/valkey": replay.Image(workshop, {"PATH": f"{workshop}/bin:{replay.SYSTEM_PATH}"}),
    }


@pytest.fixture
def engine(workshop):
    """The `commands` that run engine_main.py in an engine's place."""
    command = ["python3", shutil.copy(Path(__file__).with_name("engine_main.py"), workshop)]
    return {"vllm": command, "sglang": command}


@pytest.fixture
def install(images, scratch, cleanup):
    scratch.chmod(0o755)

    def install(values, release="kvstore", **secrets):
        objects = render(merged({"hostMemory": "32Mi", **OWN_IDS}, values), release)
        for drive in values.get("disk", {}).get("hostPaths", []):
            (scratch / drive.lstrip("/")).mkdir(parents=True, exist_ok=True)
        tokens = {"hint": "for-routers\n", "data": "for-data\n", "admin": "for-admins\n"}
        usual = {"tokens": tokens, "redis": {"password": 'a "hard" $word#\\1\r\n'}}
        return Node(objects, usual | secrets, images, scratch, cleanup)

    return install
