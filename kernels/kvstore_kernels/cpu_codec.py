"""Quantizes while it gathers, and the reverse: a batch in one call without the GIL.

A head's values are one LLVM vector, which the compiler cuts to the CPU's width. Each combination
of formats is compiled when a store first needs it, and kept on disk.
"""

from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from kvstore_kernels.codec import ALIGNMENT, FORMATS, Codec
from kvstore_kernels.cpu import compile_nogil, fence
from kvstore_kernels.quantize import LEAST_SCALE, LIMITS
from kvstore_kernels.transfer import Transfer

_I8, _I16, _I32, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()


class _Row:
    """Emits the code for one row. It handles signs separately, and magnitudes as float32."""

    def __init__(self, builder: Any, variant: str) -> None:
        pool, codes, lanes = variant.split()
        self._b, self._lanes = builder, int(lanes)
        self._pool, self._codes = getattr(torch, pool), getattr(torch, codes)
        exponent, mantissa = FORMATS[self._pool]
        self._infinity = (1 << exponent) - 1 << mantissa

    def scale(self, paged: Any) -> Any:
        b, size = self._b, self._with("and_", self._load(paged, _I16), 0x7FFF)
        finite = self._where(size, "<", self._infinity, size, 0)
        name = f"llvm.vector.reduce.smax.v{self._lanes}i16"
        reduce = cgutils.get_or_insert_function(b.module, ir.FunctionType(_I16, [size.type]), name)
        largest = self._decode(self._splat(b.call(reduce, [finite])), self._pool)
        scale = self._with("fmul", largest, 1 / LIMITS[self._codes])
        return b.extract_element(self._where(scale, ">", LEAST_SCALE, scale, LEAST_SCALE), _I32(0))

    def quantize(self, paged: Any, stored: Any, scale: Any) -> None:
        b, bits = self._b, self._load(paged, _I16)
        bits = self._where(self._with("and_", bits, 0x7FFF), ">", self._infinity, 0, bits)
        size = self._with("and_", bits, 0x7FFF)
        value = self._decode(size, self._pool)
        if self._pool == torch.float16:
            value = self._where(size, "==", self._infinity, float("inf"), value)
        value = self._at_most(b.fdiv(value, self._splat(scale)), LIMITS[self._codes])
        code = self._encode(value, self._codes)
        negative = self._with("or_", code, 0x80) if self._codes.is_floating_point else b.neg(code)
        code = b.trunc(self._where(bits, "<", 0, negative, code), self._vector(_I8))
        b.store(code, b.inttoptr(stored, code.type.as_pointer()), align=1)

    def dequantize(self, paged: Any, stored: Any, scale: Any) -> None:
        b = self._b
        code = b.sext(self._load(stored, _I8), self._vector(_I16))
        if self._codes.is_floating_point:
            size = self._with("and_", code, 0x7F)
        else:
            size = self._where(code, "<", 0, b.neg(code), code)
        value = b.fmul(self._decode(size, self._codes), self._splat(scale))
        bits = self._encode(self._at_most(value, torch.finfo(self._pool).max), self._pool)
        bits = b.or_(bits, self._with("and_", code, -0x8000))
        store = b.store(bits, b.inttoptr(paged, bits.type.as_pointer()), align=ALIGNMENT)
        store.set_metadata("nontemporal", b.module.add_metadata([_I32(1)]))

    def _decode(self, size: Any, dtype: torch.dtype) -> Any:
        b, (exponent, mantissa) = self._b, FORMATS[dtype]
        size = b.zext(size, self._vector(_I32))
        whole = b.sitofp(size, self._vector(_F32))
        if not exponent:
            return whole
        bias = (1 << exponent - 1) - 1
        bits = self._with("add", self._with("shl", size, 23 - mantissa), 127 - bias << 23)
        normal = b.bitcast(bits, whole.type)
        if dtype == torch.bfloat16:
            return normal
        subnormal = self._with("fmul", whole, 2.0 ** (1 - bias - mantissa))
        return self._where(size, "<", 1 << mantissa, subnormal, normal)

    def _encode(self, value: Any, dtype: torch.dtype) -> Any:
        """Rounds to nearest, and ties to even."""
        b, (exponent, mantissa) = self._b, FORMATS[dtype]
        bias, cut = (1 << exponent - 1) - 1 if exponent else 1 - mantissa, 23 - mantissa
        # Added to this, a small value is rounded and lands in the lowest bits.
        anchor = 2.0 ** (1 - bias + cut)
        small = b.bitcast(self._with("fadd", value, anchor), self._vector(_I32))
        result = self._with("and_", small, 0xFFFF)
        if exponent:
            bits = b.bitcast(value, small.type)
            odd = self._with("and_", self._with("lshr", bits, cut), 1)
            bits = self._with("add", b.add(bits, odd), (1 << cut - 1) - 1 - (127 - bias << 23))
            normal = self._with("lshr", bits, cut)
            if dtype == torch.bfloat16:
                result = normal
            else:
                result = self._where(value, "<", 2.0 ** (1 - bias), result, normal)
        return b.trunc(result, self._vector(_I16))

    def _vector(self, element: Any) -> Any:
        return ir.VectorType(element, self._lanes)

    def _load(self, address: Any, element: Any) -> Any:
        return self._b.load(self._b.inttoptr(address, self._vector(element).as_pointer()), align=1)

    def _splat(self, scalar: Any) -> Any:
        one = self._b.insert_element(self._vector(scalar.type)(None), scalar, _I32(0))
        return self._b.shuffle_vector(one, one, self._vector(_I32)(None))

    def _with(self, operation: str, vector: Any, number: float) -> Any:
        return getattr(self._b, operation)(vector, vector.type(number))

    def _where(self, vector: Any, relation: str, number: float, *choices: Any) -> Any:
        compare = self._b.fcmp_ordered if vector.type.element == _F32 else self._b.icmp_signed
        kind = next(each.type for each in choices if isinstance(each, ir.Value))
        yes, no = (each if isinstance(each, ir.Value) else kind(each) for each in choices)
        return self._b.select(compare(relation, vector, vector.type(number)), yes, no)

    def _at_most(self, vector: Any, most: float) -> Any:
        return self._where(vector, "<", most, vector, most)


def _row_ir(_: Any, variant: Any, step: Any, paged: Any, stored: Any, scale: Any) -> Any:
    """Runs a method of _Row. `scale` is an address: a computed scale is written to it first."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row = _Row(builder, variant.literal_value)
        scale_pointer = builder.inttoptr(args[4], _F32.as_pointer())
        if step.literal_value == "scale":
            builder.store(row.scale(args[2]), scale_pointer)
        else:
            getattr(row, step.literal_value)(args[2], args[3], builder.load(scale_pointer))

    return types.void(variant, step, types.int64, types.int64, types.int64), generate


_row = intrinsic(prefer_literal=True)(_row_ir)


@cache
def _compile(variant: str) -> Any:
    def convert(
        table: Any,
        shape: Any,
        pages: Any,
        scales: int,
        host: int,
        offsets: Any,
        block_ids: Any,
        to_device: bool,
    ) -> None:
        tokens, heads, head_dim, page_bytes = shape
        for block in range(len(block_ids)):
            for page in range(pages[0], pages[1]):
                address, block_stride, token_stride, head_stride = table[page]
                address += block_ids[block] * block_stride
                stored = host + offsets[block] + page * page_bytes
                own_scale = stored + tokens * heads * head_dim
                for token in range(tokens):
                    for head in range(heads):
                        paged = address + token * token_stride + head * head_stride
                        scale = scales + 4 * (page * heads + head) if scales else own_scale
                        if to_device:
                            _row(variant, "dequantize", paged, stored, scale)
                        else:
                            if not scales:
                                _row(variant, "scale", paged, stored, scale)
                            _row(variant, "quantize", paged, stored, scale)
                        stored += head_dim
                        own_scale += 4
        fence()

    return compile_nogil(
        convert,
        "void(int64[:, ::1], UniTuple(int64, 4), UniTuple(int64, 2), int64, int64, int64[::1],"
        " int64[::1], boolean)",
    )


class CpuCodecKernel:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        variant = f"{codec.pool_dtype} {codec.dtype} {codec.head_dim}"
        self._convert = _compile(variant.replace("torch.", ""))

    def __call__(self, transfer: Transfer) -> None:
        codec, pages = self._codec, self._codec.pages(transfer.layers)
        self._convert(
            codec.table,
            (codec.tokens, codec.heads, codec.head_dim, codec.page_bytes),
            (pages.start, pages.stop),
            0 if codec.computed else codec.scales.data_ptr(),
            transfer.host.bytes.data_ptr(),
            transfer.offsets,
            transfer.block_ids,
            transfer.to_device,
        )
