"""Teaches Numba to compile parts, fragments, layouts and instructions. Importing it does so."""

from cutlass_edu.runtime.lowering import assembly, folding, functions, layouts, precision  # noqa: F401
