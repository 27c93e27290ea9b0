import os
import subprocess
import sys
from textwrap import dedent

import pytest
import torch

from kvstore_kernels import choice, mover, residency
from kvstore_kernels.cpu import CpuKernel
from kvstore_kernels.host_buffer import HostBuffer
from kvstore_kernels.pages import Pages
from kvstore_kernels.reference import ReferenceKernel
from kvstore_kernels.streams import Streams
from support.layouts import LAYOUTS, NUM_BLOCKS, check_round_trip, random_layers
from support.servers import ROOT

CPU = torch.device("cpu")


@pytest.mark.parametrize("kernel", [ReferenceKernel, CpuKernel])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_round_trip_is_exact_and_touches_nothing_else(layout, kernel, monkeypatch):
    monkeypatch.setattr(residency, "PIECE_BYTES", 1024)
    check_round_trip(kernel, layout, CPU)


def test_the_triton_kernel_under_the_interpreter():
    pytest.importorskip("triton")
    code = """
        import pytest
        from kvstore_kernels import triton_kernel
        from support import late_gpu
        from support.layouts import *
        from support.movers import through_mover
        cpu = torch.device("cpu")
        with pytest.MonkeyPatch.context() as patch:
            late_gpu.install(patch, real_kernels=True)
            through_mover(Pages(random_layers("fused", 0)))  # The check at start passes.
            triton_kernel.CHUNK_WORDS = 16
            patch.setattr("kvstore_kernels.choice.checked", lambda kind, pool, _: kind(pool))
            for layout in LAYOUTS:
                check_round_trip(through_mover, layout, cpu)

        # Offsets past 32 bits on both sides. Untouched pages take no memory.
        host, paged = (HostBuffer(mmap.mmap(-1, 9 << 30), cpu) for _ in range(2))
        pages, far = Pages([paged.bytes.view(9, -1)[:, :63]]), (8 << 30) + 64
        host.bytes[far : far + 63] = 7
        gather = triton_kernel.TritonGather(pages)
        gather(host.bytes, torch.tensor([far]), torch.tensor([8]), range(1), True)
        assert paged.bytes[8 << 30 :][:64].tolist() == [7] * 63 + [0]
    """
    env = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", dedent(code)], env=env, cwd=ROOT / "tests", check=True)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_triton_kernel_compiles_for_real_gpus(capability, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from kvstore_kernels.triton_kernel import CHUNK_WORDS, copy_pages

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    for word, pointer, to_device in ((8, "*i64", True), (8, "*i64", False), (1, "*u8", True)):
        kinds = [pointer, "*i64", "*i64", "*i64", "i32", "i32", *["constexpr"] * 3]
        constants = {"word": word, "chunk": CHUNK_WORDS, "to_device": to_device}
        signature = dict(zip(copy_pages.arg_names, kinds, strict=True))
        source = triton.compiler.ASTSource(copy_pages, signature, constants)
        compiled = triton.compile(source, target, {"num_warps": 8})
        assert f"sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"]


@pytest.mark.parametrize("broken", [lambda *_: None, lambda *_: 1 / 0])
def test_a_kernel_that_fails_its_check_is_replaced_with_a_warning(broken, caplog):
    pages = Pages(random_layers("fused", 0))
    assert type(choice.checked(CpuKernel, pages, Streams())) is CpuKernel
    assert type(choice.checked(lambda _: broken, pages, Streams())) is ReferenceKernel
    assert "failed its check" in caplog.text


def test_layouts_that_share_a_shape_have_different_descriptions():
    token_major, head_major = (Pages(random_layers(n, 0)) for n in ("block-first", "head-major"))
    assert token_major.description != head_major.description
    assert token_major.description == Pages(random_layers("kv-first", 0)).description


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([torch.zeros(1, 8).expand(4, 8)], "overlaps"),
        ([torch.zeros(64).as_strided((4, 16), (8, 1))], "overlaps"),
        ([torch.zeros(4, 20000)[:, ::2]], "10000 pieces"),
        ([torch.zeros(4, 8), torch.zeros(5, 8)], "differ"),
        ([torch.zeros(4, 8, device="meta")], "meta"),
        ([], "must be a layer"),
    ],
)
def test_a_layout_that_cannot_be_handled_is_refused(layers, message):
    with pytest.raises(ValueError, match=message):
        Pages(layers)


@pytest.mark.parametrize(("offset", "block_id"), [(0, NUM_BLOCKS), (0, -1), (1 << 16, 0), (-64, 0)])
def test_a_copy_out_of_range_is_refused(offset, block_id):
    copier, host = (
        mover.Mover(Pages(random_layers("block-first", 0))),
        HostBuffer(bytearray(1 << 16), CPU),
    )
    with pytest.raises(ValueError, match="out of range"):
        copier.copy(host, [offset], [block_id], to_device=True, after=[])
