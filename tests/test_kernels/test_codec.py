"""The kernels that quantize."""

import os
import subprocess
import sys
from textwrap import dedent

import numpy as np
import pytest
import torch

from kvstore_kernels import choice
from kvstore_kernels.cpu_codec import CpuCodecKernel
from kvstore_kernels.host_buffer import HostBuffer
from kvstore_kernels.quantize import LIMITS, dequantize, quantize, row_scales
from kvstore_kernels.reference import ReferenceKernel
from kvstore_kernels.streams import Streams
from kvstore_kernels.transfer import Transfer
from support.codecs import VARIANTS, check_codec, make_pool
from support.servers import ROOT


@pytest.mark.parametrize(("dtype", "limit"), LIMITS.items())
def test_outliers_saturate_and_never_wrap(dtype, limit):
    values = torch.tensor([limit + 1, 2 * limit, 1e30, torch.inf, torch.nan, 3])
    expected = torch.tensor([limit] * 4 + [0, 3])
    for sign in (1, -1):
        assert torch.equal(quantize(sign * values, torch.ones(1), dtype).float(), sign * expected)
    largest = torch.tensor([limit]).to(dtype)
    assert dequantize(largest, torch.tensor(1e4), torch.float16).item() == 65504


def test_a_row_survives_zeros_and_values_that_are_not_finite():
    rows = torch.tensor([[0, 0, 0, 0], [torch.nan, -torch.inf, 254, 2]])
    scales = row_scales(rows, torch.int8)
    result = dequantize(quantize(rows, scales, torch.int8), scales, torch.float16)
    assert result.tolist() == [[0, 0, 0, 0], [0, -254, 254, 2]]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_cpu_kernel_matches_the_reference(variant):
    check_codec(CpuCodecKernel, variant, "cpu")


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_saving_a_loaded_block_again_loses_nothing_more(variant):
    codec, _ = make_pool(*variant, seed=0)
    kernel, host = CpuCodecKernel(codec), HostBuffer(bytearray(codec.block_bytes), codec.device)
    for source, target in ((1, 3), (3, 4)):
        kernel(Transfer(host, np.array([0]), np.array([source]), range(2), False))
        kernel(Transfer(host, np.array([0]), np.array([target]), range(2), True))
    assert all(torch.equal(half[3], half[4]) for half in codec.halves)
    assert not torch.equal(codec.halves[0][1], codec.halves[0][3])


def test_a_kernel_that_fails_its_check_is_replaced(caplog):
    codec, _ = make_pool(*VARIANTS[0], seed=0)
    assert type(choice.best_kernel(codec, Streams())) is CpuCodecKernel

    def never_loads(codec):
        return lambda transfer: transfer.to_device or CpuCodecKernel(codec)(transfer)

    assert type(choice.checked(never_loads, codec, Streams())) is ReferenceKernel
    assert "failed its check" in caplog.text


def test_the_triton_kernel_under_the_interpreter():
    pytest.importorskip("triton")
    code = """
        import pytest
        from support import late_gpu
        from support.codecs import *
        from support.movers import through_mover
        patch = pytest.MonkeyPatch()
        late_gpu.install(patch, real_kernels=True)
        through_mover(make_pool(*VARIANTS[0], 0)[0])  # The check at start passes.
        patch.setattr("kvstore_kernels.choice.checked", lambda kind, pool, _: kind(pool))
        # Each pool dtype with each kind of code, and each of those with each kind of scale.
        for number in (0, 3, 4, 7, 8, 11):
            check_codec(through_mover, VARIANTS[number], "cpu")
    """
    env = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", dedent(code)], env=env, cwd=ROOT / "tests", check=True)


@pytest.mark.parametrize(("capability", "variant"), [(80, VARIANTS[9]), (90, VARIANTS[0])])
def test_the_triton_kernel_compiles_for_real_gpus(capability, variant, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from kvstore_kernels.triton_codec import OPTIONS, constants, convert_pages

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    for to_device in (False, True):
        fixed = constants(make_pool(*variant, seed=0)[0], to_device)
        kinds = ["*i8", "*i64", "*fp32", "*i64", "*i64", *["i32"] * 6, *["constexpr"] * len(fixed)]
        signature = dict(zip(convert_pages.arg_names, kinds, strict=True))
        aligned = {(number,): [["tt.divisibility", 16]] for number in range(3)}
        source = triton.compiler.ASTSource(convert_pages, signature, fixed, aligned)
        ptx = triton.compile(source, target, OPTIONS).asm["ptx"]
        assert f"sm_{capability}" in ptx
        # Single bytes would waste most of PCIe.
        assert "global.v4" in ptx
        assert not any(f"global.b{bits}" in ptx for bits in (8, 16))
