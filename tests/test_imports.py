"""Imports run one way."""

import ast
import re

from support.servers import ROOT

BASE = (
    r"kvstore\.(address|arena|config\w*|dtypes|errors|fingerprint|index|keys|memory|mode|namespace"
    r"|policy.*|prompt|reach|results|spec|text|version)|kvstore_workers\.reason"
)
SERVER = r"kvstore\.rpc\.(access|\w*routes|\w*server|sockets|private_main)"
# The first rule that matches a module says which of ours it may import.
MAY_IMPORT = {
    r"kvstore\.keys": "",
    r"kvstore\.policy.*": r"kvstore\.policy.*",
    r"kvstore\.index": r"kvstore\.policy\.base",
    r"kvstore_kernels.*": r"kvstore_kernels\..*",
    r"kvstore_workers.*": r"kvstore_workers\..*",
    BASE: BASE,
    r"kvstore\.scales": rf"{BASE}|kvstore_kernels\.quantize",
    r"kvstore\.node.*": rf"{BASE}|kvstore\.node.*|kvstore_workers\..*",
    SERVER: rf"{BASE}|kvstore\.(rpc|node|v1).*|kvstore_workers\..*",
    r"kvstore\.rpc.*": rf"{BASE}|kvstore\.v1.*|(?!{SERVER})kvstore\.rpc.*",
    r"kvstore\.(engine|integrations).*": (
        rf"{BASE}|kvstore\.rpc\.(link|client)|kvstore\.(engine.*|scales)|kvstore_(kernels|workers)\..*"
        r"|kvstore\.integrations\.(vllm|transformers).*"
    ),
    r"kvstore\.(cli|tools|__main__).*|kvstore": r"(?!kvstore\.v1).*",
}


def runtime_imports(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from runtime_imports(child)


def modules():
    for base, package in (
        ("", "kvstore"),
        ("workers", "kvstore_workers"),
        ("kernels", "kvstore_kernels"),
    ):
        for path in (ROOT / base / package).rglob("*.py"):
            name = ".".join(path.relative_to(ROOT / base).with_suffix("").parts)
            if not name.startswith("kvstore.v1"):
                yield (
                    name.removesuffix(".__init__"),
                    set(runtime_imports(ast.parse(path.read_text()))),
                )


def test_imports_run_one_way():
    wrong = []
    for module, imports in modules():
        allowed = next(
            rule for pattern, rule in MAY_IMPORT.items() if re.fullmatch(pattern, module)
        )
        ours = [name for name in imports if name.startswith(("kvstore.", "kvstore_"))]
        wrong += [(module, name) for name in ours if not re.fullmatch(allowed, name)]
    assert wrong == []


def test_protobuf_stays_in_the_rpc_layer_and_the_index_knows_no_sockets_or_clocks():
    for module, imports in modules():
        roots = {name.partition(".")[0] for name in imports}
        if not module.startswith(("kvstore.rpc", "kvstore.tools")):
            assert not roots & {"grpc", "google"}, module
        if module.startswith(("kvstore.core.index", "kvstore.core.policy", "kvstore.core.keys")):
            assert not roots & {"socket", "time", "asyncio"}, module
