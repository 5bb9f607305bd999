"""Typed views of a block's dynamic shared memory."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.np.numpy_support import from_dtype

from cutlass_edu.runtime.arrays import row_major_strides
from cutlass_edu.runtime.lowering.fragments import dtype_of, shape_of
from cutlass_edu.runtime.lowering.static import Call

SHARED_SPACE = 3
_BASE, _BASE_ALIGNMENT = "shared_memory", 1024  # The period of the widest swizzle.
_BYTE = ir.IntType(8)


def view_shared_memory(shape: Any, dtype: Any, offset: Any) -> Call:
    """Type ``shared_buffer(shape, dtype, offset)``."""
    extents, element = shape_of(shape), dtype_of(dtype)
    kind = types.Array(from_dtype(element), len(extents), "C")

    def generate(context: Any, builder: Any, values: Sequence[Any]) -> Any:
        if (base := builder.module.globals.get(_BASE)) is None:
            base = cgutils.add_global_variable(
                builder.module, ir.ArrayType(_BYTE, 0), _BASE, SHARED_SPACE
            )
            base.linkage, base.align = "external", _BASE_ALIGNMENT
        start = builder.gep(builder.addrspacecast(base, _BYTE.as_pointer()), [values[2]])
        array = context.make_array(kind)(context, builder)
        word = context.get_value_type(types.intp)
        context.populate_array(
            array,
            data=builder.bitcast(start, array.data.type),
            shape=list(map(word, extents)),
            strides=list(map(word, row_major_strides(extents, element.itemsize))),
            itemsize=word(element.itemsize),
            meminfo=None,
        )
        return array._getvalue()

    return Call(kind, (shape, dtype, types.int32), generate)
