"""The manual's commands and programs run, and its links lead somewhere.

Those that need an engine or Helm are run by the `test_manual.py` of that suite.
"""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from support.blocks import SPEC, save
from support.manual import PAGES, SOCKET, Shell, blocks, commands, commands_of
from support.servers import ROOT
from support.traffic import chats

# A block with one of these is left to another test, or needs a cluster or a container engine.
ELSEWHERE = re.compile(r"^(vllm|vllm-router|curl|python|helm|make|docker|kubectl) ", re.M)
TOKEN_IDS = list(range(100))


def shell_blocks(page):
    needs_vllm = page == "docs/walkthrough.md"
    return [each for each in blocks(page, "sh") if not (needs_vllm or ELSEWHERE.search(each))]


@pytest.fixture
def shell(start_redis, start_service, open_store, scratch):
    """Two nodes and a Redis. The first has an engine, which has cached one prompt."""
    redis = start_redis("maxmemory 1gb", "maxmemory-policy allkeys-lru")
    nodes = [start_service(also=["127.0.0.1:0"], redis_url=redis.url) for _ in range(2)]
    store = open_store(nodes[0], replace(SPEC, model="org/llama"), "llama-0")
    save(store, store.keys(TOKEN_IDS))
    folder = scratch / "home"
    folder.mkdir()
    (folder / "prompt.json").write_text(json.dumps(TOKEN_IDS))
    (folder / "tenant.salt").write_text("a secret\n")
    (folder / "sample.txt").write_text((ROOT / "LICENSE").read_text()[:2500])
    for node in (1, 2):
        lines = (
            json.dumps({"timestamp": 1000 * at + node, "hash_ids": ids})
            for at, ids in enumerate(chats(50, node))
        )
        (folder / f"node{node}.jsonl").write_text("\n".join(lines) + "\n")
    names = {
        SOCKET: nodes[0].address,
        "127.0.0.1:50051": nodes[0].tcp,
        "node-1:50051": nodes[0].tcp,
        "node-2:50051": nodes[1].tcp,
        "redis://cache": redis.url,
        "/mnt/": f"{scratch}/",
    }
    return Shell(folder, names)


@pytest.mark.parametrize("page", [page for page in PAGES if shell_blocks(page)])
def test_a_pages_commands_work(page, shell, scratch):
    for command in (each for block in shell_blocks(page) for each in commands(block)):
        if command.startswith("grpcurl") and not shutil.which("grpcurl"):
            pytest.skip("grpcurl is not installed")
        if command.startswith("kvstore serve"):
            command = re.sub(r"--host-memory \S+", "--host-memory 64MiB", command)
            with shell.serving(command.replace(SOCKET, f"unix://{scratch}/new.sock"), "ready on"):
                pass
        else:
            shell.run(command)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_programs_print_what_they_say(page, shell):
    program = "\n".join(blocks(page, "python"))
    printed = shell.run_python(program)
    for promised in re.findall(r"print\(.*\)  # (\d+)$", program, re.M):
        assert promised in printed.splitlines()


def test_the_manuals_make_targets_exist():
    text = "".join((ROOT / page).read_text() for page in (*PAGES, "CONTRIBUTING.md"))
    targets = {*re.findall(r"`make ([a-z-]+)", text), *(each[0] for each in commands_of("make"))}
    assert {"demo", "test"} < targets
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tests/*/README.md")):
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings]
                assert anchor in anchors, f"{page.name}: {file}#{anchor}"
