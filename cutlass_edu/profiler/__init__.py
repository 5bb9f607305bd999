"""Verify and time GEMM kernels, with the flags and columns of the CUTLASS profiler.

`profile` is ``cutlass-edu profile`` as a function::

    import cutlass_edu as ce

    found = ce.profiler.profile(m="256:1024:256", A="f16:row", kernels="*stream_k*")
    print(found)
"""

from cutlass_edu.profiler.report import Profile
from cutlass_edu.profiler.results import Result
from cutlass_edu.profiler.running import profile
from cutlass_edu.profiler.shapes import NamedShape, read_shapes

__all__ = ["NamedShape", "Profile", "Result", "profile", "read_shapes"]
