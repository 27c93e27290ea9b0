"""A whole batch in one call without the GIL, compiled by Numba."""

from contextlib import suppress
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from kvstore_kernels.pages import Pages
from kvstore_kernels.transfer import Transfer

_LINE = 64


def _stream_line_ir(_: Any, target: Any, source: Any) -> Any:
    """Copy a cache line with a non-temporal store, which does not read the target first."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()
        data = builder.load(builder.inttoptr(args[1], line), align=1)
        store = builder.store(data, builder.inttoptr(args[0], line), align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), generate


def _memcpy_ir(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, origin, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _fence_ir(_: Any) -> Any:
    """Non-temporal stores are not visible to other processes in order without one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


_stream_line, _memcpy, fence = map(intrinsic, (_stream_line_ir, _memcpy_ir, _fence_ir))


def _copy(table: Any, host: int, offsets: Any, block_ids: Any, to_device: bool) -> None:
    for block in range(len(block_ids)):
        for page in range(len(table)):
            paged = table[page, 0] + block_ids[block] * table[page, 1]
            stored = host + offsets[block] + table[page, 3]
            target, source = (paged, stored) if to_device else (stored, paged)
            size = table[page, 2]
            head = min(-target % _LINE, size)
            tail = size - (size - head) % _LINE
            _memcpy(target, source, head)
            for at in range(head, tail, _LINE):
                _stream_line(target + at, source + at)
            _memcpy(target + tail, source + tail, size - tail)
    fence()


def compile_nogil(function: Any, signature: str) -> Any:
    with suppress(RuntimeError, OSError):  # There may be no folder to keep the result in.
        return numba.njit(signature, nogil=True, cache=True)(function)
    return numba.njit(signature, nogil=True)(function)


_compiled = compile_nogil(_copy, "void(int64[:, ::1], int64, int64[::1], int64[::1], boolean)")


class CpuKernel:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages

    def __call__(self, transfer: Transfer) -> None:
        host, offsets, block_ids, layers, to_device = transfer
        table = self._pages.table[self._pages.rows(layers)]
        _compiled(table, host.bytes.data_ptr(), offsets, block_ids, to_device)
