"""Explicit vector arithmetic and raw pointers for numba kernels.

A block is an LLVM vector of a few registers' worth of floats; LLVM splits it into whatever the processor
has. Blocks support `+ * /` and `abs`, and a scalar operand stands for a block full of it. Nothing here
checks bounds or keeps an array alive: take pointers only to a kernel's arguments.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

from ddl_mpi.runtime.jit_cache import config

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# Seven blocks must fit the registers: four registers each with AVX-512 or NEON, two with AVX2.
BLOCK_BYTES = 256 if "+avx512f" in _FEATURES else 64
LINE_BYTES = 64
STACK_ITEMS = 16
SQUARE = 8  # the side of what `transpose` turns; it divides every block

Pointer = Any
intrinsic: Any = extending.intrinsic  # its annotations count the typing context as an argument

_INT32 = ir.IntType(32)


class Block(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = BLOCK_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Block({dtype} x {self.lanes})")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.VectorType(manager[block.dtype].get_value_type(), block.lanes))


def _spread(builder: Any, scalar: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, count)(None))


def _on_blocks(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Code generation for `emit(builder, *blocks)`, with scalar arguments spread over the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        block = next(kind for kind in (*signature.args, signature.return_type) if isinstance(kind, Block))
        blocks = [
            value
            if kind == block
            else _spread(builder, context.cast(builder, value, kind, block.dtype), block.lanes)
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *blocks)

    return generate


def _call(builder: Any, name: str, *blocks: Any, reduces: bool = False) -> Any:
    vector = blocks[0].type
    kind = ir.FunctionType(vector.element if reduces else vector, [vector] * len(blocks))
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, blocks, fastmath=("nnan", "nsz") if "reduce.f" in name else ())


def _define_operator(operation: Any, emit: Callable[..., Any]) -> None:
    type_callable(operation)(lambda _: lambda left, right: left if isinstance(left, Block) else None)
    lower_builtin(operation, Block, types.Any)(_on_blocks(emit))


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
type_callable(abs)(lambda _: lambda block: block if isinstance(block, Block) else None)
lower_builtin(abs, Block)(_on_blocks(lambda builder, block: _call(builder, "fabs", block)))


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """The address of a contiguous array's first item."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def on_stack(_: Any, start: Any) -> Any:
    """Room for STACK_ITEMS items like those at `start`. No pointer overlaps it, so registers can hold it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(start.dtype), STACK_ITEMS)

    return start(start), generate


@intrinsic
def aligned(_: Any, start: Any) -> Any:
    """The first address from `start` on that begins a cache line."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.ptrtoint(values[0], cgutils.intp_t)
        gap = builder.and_(builder.neg(address), address.type(LINE_BYTES - 1))
        return cgutils.pointer_add(builder, values[0], gap)

    return start(start), generate


@intrinsic
def at(_: Any, start: Any, offset: Any) -> Any:
    """The address `offset` items after `start`."""
    return start(start, types.intp), lambda context, builder, signature, values: builder.gep(
        values[0], values[1:]
    )


@intrinsic
def copy(_: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cgutils.raw_memcpy(builder, values[0], values[1], values[2], source.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.void(source, source, types.intp), generate


@intrinsic
def keep_rolled(_: Any) -> Any:
    """Stops LLVM unrolling the enclosing loop, which costs more than it saves in a loop of a few turns."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def transpose(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """target[i * target_stride + j] = source[j * source_stride + i], for i and j below SQUARE."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        line, half = ir.VectorType(context.get_value_type(source.dtype), SQUARE), SQUARE // 2

        def lines(start: Any, stride: Any) -> list[Any]:
            offsets = (builder.mul(stride, stride.type(row)) for row in range(SQUARE))
            return [builder.bitcast(builder.gep(start, [offset]), line.as_pointer()) for offset in offsets]

        rows = [builder.load(address, align=1) for address in lines(*values[2:])]
        zips = [[first + i // 2 + i % 2 * SQUARE for i in range(SQUARE)] for first in (0, half)]
        for _ in range(half.bit_length()):
            rows = [
                builder.shuffle_vector(rows[row], rows[row + half], ir.VectorType(_INT32, SQUARE)(mask))
                for row in range(half)
                for mask in zips
            ]
        for row, address in zip(rows, lines(*values[:2]), strict=True):
            builder.store(row, address, align=1)
        return context.get_dummy_value()

    return types.void(source, types.intp, source, types.intp), generate


@intrinsic
def like(_: Any, start: Any, number: Any) -> Any:
    """`number` in the precision of the items at `start`."""
    return start.dtype(start, number), lambda context, builder, signature, values: context.cast(
        builder, values[1], number, start.dtype
    )


@intrinsic
def lanes(_: Any, start: Any) -> Any:
    """How many of the items at `start` make a block: a constant to the compiler."""
    return types.intp(start), lambda *_: cgutils.intp_t(Block(start.dtype).lanes)


@intrinsic
def load(_: Any, start: Any, offset: Any) -> Any:
    block = Block(start.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.gep(values[0], [values[1]])
        return builder.load(builder.bitcast(address, context.get_value_type(block).as_pointer()), align=1)

    return block(start, types.intp), generate


@intrinsic
def store(_: Any, start: Any, offset: Any, block: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.gep(values[0], [values[1]])
        builder.store(values[2], builder.bitcast(address, values[2].type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(start, types.intp, Block(start.dtype)), generate


@intrinsic
def full(_: Any, number: Any) -> Any:
    return Block(number)(number), _on_blocks(lambda builder, block: block)


@intrinsic
def lane_numbers(_: Any, start: Any) -> Any:
    """The block 0, 1, 2, ... in the precision of the items at `start`."""
    block = Block(start.dtype)
    numbers = [float(lane) for lane in range(block.lanes)]
    return block(start), lambda context, *_: context.get_value_type(block)(numbers)


@intrinsic
def multiply_add(_: Any, factor: Any, block: Any, addend: Any) -> Any:
    """factor * block + addend, fused where the processor can."""
    return block(factor, block, addend), _on_blocks(
        lambda builder, *blocks: _call(builder, "fmuladd", *blocks)
    )


@intrinsic
def fused(_: Any, factor: Any, other: Any, addend: Any) -> Any:
    """`multiply_add` for three numbers of one type."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(values[0].type, [values[0].type] * 3)
        return builder.call(builder.module.declare_intrinsic("llvm.fmuladd", [values[0].type], kind), values)

    return factor(factor, factor, factor), generate


@intrinsic
def if_greater(_: Any, block: Any, bound: Any, chosen: Any, otherwise: Any) -> Any:
    """Lane by lane, `chosen if block > bound else otherwise`."""

    def emit(builder: Any, left: Any, right: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", left, right), *choices)

    return block(block, bound, chosen, otherwise), _on_blocks(emit)


@intrinsic
def total(_: Any, block: Any) -> Any:
    """The sum of the lanes, by halves."""

    def emit(builder: Any, vector: Any) -> Any:
        while half := vector.type.count // 2:
            masks = (ir.VectorType(_INT32, half)(list(range(first, first + half))) for first in (0, half))
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, mask) for mask in masks))
        return builder.extract_element(vector, _INT32(0))

    return block.dtype(block), _on_blocks(emit)


@intrinsic
def largest(_: Any, block: Any) -> Any:
    """The maximum of the lanes. No NaN."""
    return block.dtype(block), _on_blocks(
        lambda builder, vector: _call(builder, "vector.reduce.fmax", vector, reduces=True)
    )


def _as_integers(builder: Any, vector: Any) -> Any:
    """Positive floats order like their bit patterns, and integer units are idle in these kernels."""
    bits = 8 * BLOCK_BYTES // vector.type.count
    return builder.bitcast(vector, ir.VectorType(ir.IntType(bits), vector.type.count))


@intrinsic
def keep_largest(_: Any, scores: Any, base: Any, top: Any, bases: Any) -> Any:
    """Lane by lane, the highest score so far and the base of its block. Both start at 0, and bases rise.

    NaN may count as the highest score.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        new, old, earlier = (_as_integers(builder, values[place]) for place in (0, 2, 3))
        here = _spread(builder, builder.trunc(values[1], new.type.element), scores.lanes)
        here = builder.select(builder.icmp_signed(">", new, old), here, new.type(None))
        kept = _call(builder, "smax", new, old), _call(builder, "smax", here, earlier)
        blocks = [builder.bitcast(vector, values[0].type) for vector in kept]
        return context.make_tuple(builder, signature.return_type, blocks)

    return types.UniTuple(scores, 2)(scores, types.intp, scores, scores), generate


@intrinsic
def place_of_largest(_: Any, top: Any, bases: Any) -> Any:
    """The first place of the highest score that `keep_largest` has seen; 0 if none was positive."""

    def emit(builder: Any, *blocks: Any) -> Any:
        scores, starts = (_as_integers(builder, block) for block in blocks)
        highest = _spread(builder, _call(builder, "vector.reduce.smax", scores, reduces=True), top.lanes)
        places = builder.add(starts, starts.type(list(range(top.lanes))))
        places = builder.select(
            builder.icmp_signed("==", scores, highest), places, starts.type([-1] * top.lanes)
        )
        return builder.zext(_call(builder, "vector.reduce.umin", places, reduces=True), cgutils.intp_t)

    return types.intp(top, bases), _on_blocks(emit)
