# mypy: allow-untyped-defs
"""Vectors of a fixed length for numba. LLVM holds them in whatever SIMD registers the processor has.

Loops over one head are too short for LLVM to vectorise well, and would keep their sums in memory. Vectors take
`+ - * /` and comparisons, with each other or with numbers. Arrays given to these functions are 1-D and contiguous.
"""

import operator
from functools import partial, reduce

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, int32_t, pack_array, unpack_tuple
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lit_moe.ops.fast_weights.fused import LANES

# a · b + c may become one instruction. NaN and infinity keep their meaning.
CONTRACT = ["contract"]
INDICES = ir.VectorType(int32_t, LANES)


class Vector(types.Type):
    """Blocks of `LANES` numbers. LLVM would break one long vector into scalars unless its length were a power of 2."""

    def __init__(self, dtype, blocks=1):
        self.dtype, self.blocks = dtype, blocks
        super().__init__(f"Vector({dtype}, {blocks})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager, vector):
        block = ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES)
        super().__init__(manager, vector, ir.ArrayType(block, vector.blocks))


def _repeat(builder, number):
    first = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, int32_t(0))
    return builder.shuffle_vector(first, first, INDICES(None))


def _blocks(context, builder, value, kind, vector):
    """Return the blocks of a vector, or of a number repeated to fill `vector`."""
    if isinstance(kind, Vector):
        return unpack_tuple(builder, value)
    return [_repeat(builder, context.cast(builder, value, kind, vector.dtype))] * vector.blocks


def _locate(context, builder, kind, array, start):
    """Return the address of the block that begins at `array[start]`, and which of its places lie in the array."""
    array = context.make_array(kind)(context, builder, array)
    block = ir.VectorType(context.get_value_type(kind.dtype), LANES)
    first, length = (_repeat(builder, builder.trunc(x, int32_t)) for x in (start, array.nitems))
    inside = builder.icmp_unsigned("<", builder.add(first, INDICES(list(range(LANES)))), length)
    return builder.bitcast(builder.gep(array.data, [start]), block.as_pointer()), inside


def _addresses(context, builder, kind, array, vector):
    starts = (context.get_constant(types.intp, i * LANES) for i in range(vector.blocks))
    return [_locate(context, builder, kind, array, start)[0] for start in starts]


def _call(builder, name, dtype, result, *args, **options):
    """Call an intrinsic of LLVM, with {} in its name standing for a block of `dtype`."""
    block = f"v{LANES}{'f' if isinstance(dtype, types.Float) else 'i'}{dtype.bitwidth}"
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(get_or_insert_function(builder.module, signature, name.format(block)), args, **options)


def _define(symbol, instruction):
    """Teach numba one operator: `instruction` is LLVM's name for the arithmetic, or the sign of the comparison."""
    compares = not instruction.isalpha()

    def vector_of(*kinds):
        return next((kind for kind in kinds if isinstance(kind, Vector)), None)

    def result(a, b):
        vector = vector_of(a, b)
        return Vector(types.boolean, vector.blocks) if vector and compares else vector

    def build(context, builder, signature, args):
        emit = partial(builder.fcmp_ordered, instruction) if compares else getattr(builder, instruction)
        vector = vector_of(*signature.args)
        sides = (_blocks(context, builder, x, kind, vector) for x, kind in zip(args, signature.args, strict=True))
        return pack_array(builder, [emit(a, b, flags=CONTRACT) for a, b in zip(*sides, strict=True)])

    type_callable(symbol)(lambda _: result)
    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(symbol, *kinds)(build)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
_define(operator.lt, "<")
_define(operator.le, "<=")
_define(operator.gt, ">")
_define(operator.eq, "==")


@intrinsic
def zeros(_, array, blocks):
    """Return zeros of the array's type: a block for each item of the tuple `blocks`."""
    vector = Vector(array.dtype, len(blocks))
    return vector(array, blocks), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic
def iota(_, array):
    """Return 0, 1, …, `LANES` − 1, of the array's type."""
    vector = Vector(array.dtype)
    return vector(array), lambda context, *_: context.get_value_type(vector)([list(range(LANES))])


@intrinsic
def where(_, mask, number, x):
    """Return `number` where `mask` is true and `x` elsewhere."""

    def build(context, builder, signature, args):
        parts = (_blocks(context, builder, arg, kind, x) for arg, kind in zip(args, signature.args, strict=True))
        return pack_array(builder, list(map(builder.select, *parts, strict=True)))

    return x(mask, number, x), build


@intrinsic
def total(_, x):
    """Return the sum of a vector, added in any order."""

    def build(context, builder, _, args):
        block = reduce(partial(builder.fadd, flags=CONTRACT), unpack_tuple(builder, *args))
        start = context.get_constant(x.dtype, -0.0)
        return _call(builder, "llvm.vector.reduce.fadd.{}", x.dtype, start.type, start, block, fastmath=["reassoc"])

    return x.dtype(x), build


@intrinsic
def load(_, array, like):
    """Return the start of an array as a vector as long as `like`."""

    def build(context, builder, _, args):
        addresses = _addresses(context, builder, array, args[0], like)
        return pack_array(builder, [builder.load(address, align=4) for address in addresses])

    return like(array, like), build


@intrinsic
def store(_, array, x):
    """Write `x` to the start of an array."""

    def build(context, builder, _, args):
        for i, address in enumerate(_addresses(context, builder, array, args[0], x)):
            builder.store(builder.extract_value(args[1], i), address, align=4)

    return types.void(array, x), build


@intrinsic
def window(_, array, start):
    """Return the block that begins at `array[start]`. Places before or after the array are zero."""

    def build(context, builder, _, args):
        address, inside = _locate(context, builder, array, *args)
        empty = ir.VectorType(context.get_value_type(array.dtype), LANES)(None)
        block = _call(builder, "llvm.masked.load.{}.p0", array.dtype, empty.type, address, int32_t(4), inside, empty)
        return pack_array(builder, [block])

    return Vector(array.dtype)(array, types.intp), build


@intrinsic
def put(_, array, start, x):
    """Write the part of one block that fits, from `start` on."""

    def build(context, builder, _, args):
        (address, inside), block = _locate(context, builder, array, *args[:2]), builder.extract_value(args[2], 0)
        _call(builder, "llvm.masked.store.{}.p0", array.dtype, ir.VoidType(), block, address, int32_t(4), inside)

    return types.void(array, types.intp, x), build


@intrinsic
def append(_, array, start, x, skip):
    """Write one block less the places marked in `skip`, from `start` on, and return its end. The whole must fit."""

    def build(context, builder, _, args):
        block, keep = builder.extract_value(args[2], 0), builder.not_(builder.extract_value(args[3], 0))
        if isinstance(array.dtype, types.Integer):
            block = builder.fptosi(block, INDICES)
        kept = builder.zext(builder.bitcast(keep, ir.IntType(LANES)), args[1].type)
        address = _locate(context, builder, array, *args[:2])[0]
        # LLVM's intrinsic is one instruction here. Its version for vectors that span several registers can crash.
        if x.dtype == types.float32 and "+avx512f" in context.codegen().magic_tuple()[2]:
            name, rest = "llvm.experimental.vector.compress.{}", block.type(ir.Undefined)
            builder.store(_call(builder, name, array.dtype, block.type, block, keep, rest), address, align=4)
        else:
            # The mask cannot be predicted, so every entry is stored, and the next overwrites it if it was skipped.
            address = builder.bitcast(address, block.type.element.as_pointer())
            for i in range(LANES):
                builder.store(builder.extract_element(block, int32_t(i)), address)
                address = builder.gep(address, [builder.and_(builder.lshr(kept, kept.type(i)), kept.type(1))])
        return builder.add(args[1], builder.ctpop(kept))

    return types.intp(array, types.intp, x, skip), build


@intrinsic
def prefetch(_, array, start):
    """Start moving the cache line of `array[start]` towards the processor. It need not lie in the array."""

    def build(context, builder, _, args):
        address = builder.bitcast(_locate(context, builder, array, *args)[0], ir.IntType(8).as_pointer())
        _call(builder, "llvm.prefetch.p0", array.dtype, ir.VoidType(), address, int32_t(0), int32_t(3), int32_t(1))

    return types.void(array, types.intp), build
