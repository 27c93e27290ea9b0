"""The Dockerfiles' steps, and the Compose file's commands."""

import json
import os
import re
import shutil
import subprocess

import pytest

import kvstore
from deploy.images import as_user, instructions
from deploy.kubelet import Program, replace_all
from kvstore.tools.local_redis import free_port
from support.servers import ROOT

pytestmark = pytest.mark.timeout(600)


def command_in(image, words, env=None):
    variables = {name: image.localize(value) for name, value in (image.env | (env or {})).items()}
    return [*as_user(*image.user.split(":")), *words], variables


def run_in(image, *words):
    command, env = command_in(image, words)
    return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("name", ["kvstore", "vllm-kvstore"])
def test_an_image_gains_the_package_and_no_torch_or_cuda(images, name):
    code = "import importlib.metadata as m; print(*(d.name for d in m.distributions()))"
    installed = run_in(images[name], "python3", "-c", code).stdout
    assert "tiered-kvstore" in installed
    assert not re.search("torch|nvidia|cuda|triton|numpy|numba", installed)


def test_the_sglang_image_has_the_tested_release_and_the_steps_of_the_vllm_image():
    (base, *steps), (_, *replayed) = (
        instructions(ROOT / f"deploy/Dockerfile.{name}") for name in ("sglang", "vllm")
    )
    tested = re.search(r"(?m)^version=(.+)", (ROOT / "scripts/sglang-python").read_text())[1]
    assert base == ["ARG", f"BASE=lmsysorg/sglang:v{tested}"]
    assert steps == replayed


def test_the_service_image_is_small(images):
    files = [path for path in images["kvstore"].root.rglob("*") if not path.is_symlink()]
    assert sum(path.stat().st_size for path in files) < 100e6


def test_the_service_image_runs_as_it_is(images, scratch):
    image = images["kvstore"]
    assert not image.user.startswith("0")
    command, env = command_in(image, image.entrypoint + image.cmd, {"KVSTORE_HOST_MEMORY": "4Mi"})
    with Program(command, scratch / "log", env) as service:
        service.wait_for(lambda: "ready on" in service.log)
        status = json.loads(run_in(image, "kvstore", "status", "--json").stdout)
        assert status["host"]["capacity_bytes"] == 4 << 20
        service.process.terminate()
        assert service.process.wait(60) == 0


def test_the_compose_file_is_valid_and_its_services_work_together(images, scratch, cleanup):
    # `config` needs no engine, and is given none.
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(scratch),
        "DOCKER_HOST": f"unix://{scratch}/none",
    }
    compose = ["docker-compose", "-f", ROOT / "deploy/compose.yaml", "--profile", "gpu"]
    text = subprocess.check_output([*compose, "config", "--format", "json"], env=env, text=True)
    for service in json.loads(text)["services"].values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        if build := service.get("build"):
            assert build["context"] == str(ROOT) and (ROOT / build["dockerfile"]).exists()

    scratch.chmod(0o1777)
    local = {port: free_port() for port in ("6379", "50051", "9410")}
    local |= {
        "0.0.0.0": "127.0.0.1",
        "redis://valkey": "redis://127.0.0.1",
        "/run/kvstore": scratch,
    }
    services = json.loads(text)["services"]
    # A named volume starts as a copy of the image's folder. Nothing else may be written.
    (disk,) = [it for it in services["kvstore"]["volumes"] if it["source"] == "disk"]
    assert disk["type"] == "volume"
    in_image = images["kvstore"].localize(disk["target"])
    local[disk["target"]] = shutil.copytree(in_image, scratch / "disk")
    valkey = [replace_all(word, local) for word in services["valkey"]["command"]]
    cleanup.enter_context(Program(valkey, scratch / "valkey.log"))
    image, ours = images["kvstore"], services["kvstore"]
    variables = {name: replace_all(value, local) for name, value in ours["environment"].items()}
    check = [replace_all(word, local) for word in ours["healthcheck"]["test"][1:]]
    assert run_in(image, *check).returncode == 1
    command, env = command_in(image, image.entrypoint + image.cmd, variables)
    service = cleanup.enter_context(Program(command, scratch / "kvstore.log", env))
    service.wait_for(lambda: run_in(image, *check).returncode == 0)
    published = {port["target"] for port in ours["ports"]}
    assert published == {50051, 9410}
    with kvstore.Client(f"127.0.0.1:{local['50051']}") as client:
        service.wait_for(lambda: client.status()["redis"]["round_trip_seconds"])

        engine = services["vllm"]
        words = ["python3", ROOT / "tests/deploy/engine_main.py"]
        words += [replace_all(word, local) for word in engine["command"]]
        stand_in = Program(words, scratch / "vllm.log", images["vllm-kvstore"].env)
        cleanup.enter_context(stand_in).wait_for(client.engines)
    assert engine["group_add"] == [image.user.split(":")[1]]
    assert list((scratch / "disk").glob("*/kvstore-v1.*"))
