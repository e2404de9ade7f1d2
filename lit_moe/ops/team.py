# mypy: allow-untyped-defs
"""Call compiled code on OpenMP's threads without Python: taking turns at the GIL would cost as much as short work.

numba's own `parallel=True` aborts in a forked child when it uses GNU OpenMP, and otherwise starts a second pool.
"""

from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once_value, int32_t, intp_t, is_null, unpack_tuple
from numba.extending import intrinsic


@intrinsic
def on_team(typing, openmp, threads, function, job):
    """With `job` = `(left, args)`, call `function(part, *args)` once for each part below `left[0]`.

    The parts are shared among `threads` if `openmp` is the address of `GOMP_parallel`, and done here if it is 0.
    An exception cannot leave a thread, so a part that raises one sets `left[1]`.
    """
    signature = function.get_call_type(typing, (types.intp, *job[1]), {})

    def define_task(context, module, pointer):
        """Return what each thread runs: count `left` down, atomically, and do the part that it drew."""
        compiled = function.dispatcher.overloads[signature.args]
        context.add_linking_libs([compiled.library])
        task = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer]), "task")
        task.linkage = "internal"
        builder, draw = ir.IRBuilder(task.append_basic_block()), task.append_basic_block()
        left, args = unpack_tuple(builder, builder.load(task.args[0]))
        left = context.make_array(job[0])(context, builder, left).data
        builder.branch(draw)
        builder.position_at_end(draw)
        part = builder.sub(builder.atomic_rmw("sub", left, intp_t(1), "monotonic"), intp_t(1))
        with builder.if_then(builder.icmp_signed("<", part, intp_t(0))):
            builder.ret_void()
        values = [part, *unpack_tuple(builder, args)]
        status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, signature, values)
        with builder.if_then(status.is_error, likely=False):
            builder.store(intp_t(1), builder.gep(left, [intp_t(1)]))
        builder.branch(draw)
        return task

    def build(context, builder, _, values):
        shared = alloca_once_value(builder, values[3])
        task = define_task(context, builder.module, shared.type)
        with builder.if_else(is_null(builder, values[0])) as (alone, together):
            with alone:
                builder.call(task, [shared])
            with together:
                parallel = ir.FunctionType(ir.VoidType(), [task.type, shared.type, int32_t, int32_t]).as_pointer()
                builder.call(builder.inttoptr(values[0], parallel), [task, shared, values[1], int32_t(0)])

    return types.void(openmp, types.int32, function, job), build
