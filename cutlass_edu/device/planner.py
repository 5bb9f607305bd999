"""From checked products to a program: choose a kernel, and repack what it cannot read."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from cutlass_edu.device import tuning
from cutlass_edu.device.choose import choose
from cutlass_edu.device.options import Options
from cutlass_edu.device.product import Product
from cutlass_edu.dtypes import ElementType
from cutlass_edu.epilogue import Fusion, Reduce, Tree
from cutlass_edu.epilogue.ports import SCALES
from cutlass_edu.kernel import GemmConfig, Problem
from cutlass_edu.kernel.assembly import build_launches, can_read
from cutlass_edu.kernel.combining import combining_launch
from cutlass_edu.kernel.problem import MAX_EXTENT
from cutlass_edu.kernel.quantized import check_family, choose_quantized
from cutlass_edu.kernel.repack import copy_launches, padded_pitch, repack_launches, widen_launch
from cutlass_edu.kernel.scaled_choice import choose_scaled, has_scaled_rule
from cutlass_edu.runtime.arguments import SlotNumber
from cutlass_edu.runtime.arrays import Shape, View, kernel_dtype, row_major_strides
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.compiling.fingerprint import fingerprint
from cutlass_edu.runtime.launcher import Launch
from cutlass_edu.runtime.program import Program
from cutlass_edu.thread.packing import Packing
from cutlass_edu.threadblock.operands import block_scale_shapes


class Planner:
    """Writes the program of one call.

    Args:
        products: The call's.
        outs: For each of them, the arrays (..., M, N) that its results go to.
        options: The call's.
        program: An empty one to write in.
        overlapping: Whether the results share memory with an input.
        known: Problems to compute as well, which need no work to bring them to that form.

    Attributes:
        config: The kernel, or None if there is nothing to compute.
        reason: Why that one.
        problems: What it was chosen for, before any repacking.
        copies: For each array that is copied on the way, why.
    """

    def __init__(
        self,
        products: Sequence[Product],
        outs: Sequence[Sequence[View]],
        options: Options,
        program: Program,
        overlapping: bool,
        known: Sequence[Problem] = (),
    ) -> None:
        self.program = program
        self.config: GemmConfig | None = None
        self.reason = "the result is empty"
        self.problems: list[Problem] = []
        self.copies: dict[str, str] = {}
        self._options, self._overlapping = options, overlapping
        self._last_launches: list[Launch] = []
        self._fused: dict[str, tuple[Tree, Any]] = {}
        self._is_one = sum(not product.is_empty for product in products) == 1
        self._has_block_scales = any(any(product.block_scales) for product in products)
        found = [self._problem(*pair) for pair in zip(products, outs, strict=True)]
        for problems in _by_epilogue([*known, *filter(None, found)]):
            self.config, self.reason = self._choose(problems, program.backend)
            self.problems += problems
            program.add(self._launches(problems, self.config))
        program.add(self._last_launches)

    def _launches(self, problems: list[Problem], config: GemmConfig) -> list[Launch]:
        readable = self._readable(problems, config)
        return build_launches(config, readable, self.program.backend, self.program.allocate)

    def _problem(self, product: Product, outs: Sequence[View]) -> Problem | None:
        """Bring a product's arrays to three aligned axes: batch, rows and columns."""
        formula = self._options.formula
        results = [self._result(out) if out.size else out for out in outs]
        if product.is_empty:  # A reduction of no elements still has a value: its identity.
            for result, kind, view in zip(
                formula.results, product.result_types, results, strict=True
            ):
                if view.size and isinstance(result, Reduce):
                    launch = combining_launch(replace(result, type=kind), None, view)
                    self._last_launches.insert(0, launch)
            return None
        names = "a", *"b" * formula.products
        operands = list(map(self._one_batch_axis, names, product.operands))
        inputs = dict(product.inputs)
        for port in formula.ports[len(operands) : -len(results)]:
            if isinstance(array := inputs.get(port.name), View):
                prepare = self._aligned if port.axes is None else self._one_batch_axis
                inputs[port.name] = prepare(port.name, array)
        if formula.is_elementwise and not self._has_block_scales:
            operands, results, inputs = _fold_batch_into_rows(operands, results, inputs)
        tree, arguments = self._fuse(inputs, product)
        a, b, *second_b = (x.view(kernel_dtype(x.dtype)) for x in operands)
        d, *more_results = (x.view(kernel_dtype(x.dtype)) for x in results)
        return Problem(
            a, b, d, product.a_type, product.b_type, tree, arguments,
            product.a_type.is_fp8 and self._options.accumulate == "promoted",
            self._block_scales(product) if self._has_block_scales else None,
            second_b[0] if second_b else None, tuple(more_results),
        )  # fmt: skip

    def _fuse(self, inputs: dict[str, Any], product: Product) -> tuple[Tree, Any]:
        """A product's tree and its arguments. Groups whose inputs are the same constants share."""
        formula, accumulator = self._options.formula, product.a_type.accumulator
        is_constant = not any(isinstance(x, View | SlotNumber) for x in inputs.values())
        if is_constant and repr(inputs) in self._fused:
            return self._fused[repr(inputs)]
        fused = formula.fuse(inputs, accumulator, product.result_types, self._is_one)
        if is_constant:
            self._fused[repr(inputs)] = fused
        return fused

    def _result(self, out: View) -> View:
        """Where the kernel writes, with one batch axis: in `out` if it can."""
        merged = out.merge_leading(out.ndim - 2)
        if self._overlapping:
            self.copies["out"] = "it shares memory with another argument"
        elif not out.is_aligned or merged is None:
            self.copies["out"] = "it is misaligned, or its batch axes have no common stride"
        else:
            return merged
        result = self._padded(out.shape, out.dtype)
        self._last_launches += copy_launches(out, result)
        return self._one_batch_axis("out", result)

    def _one_batch_axis(self, name: str, view: View) -> View:
        if view.size == 0:
            batch = math.prod(view.shape[:-2])
            return self._padded((batch, *view.shape[-2:]), view.dtype)
        if merged := self._aligned(name, view).merge_leading(view.ndim - 2):
            return merged
        self.copies[name] = "its batch axes have no common stride"
        lines = view.shape[-2:] if name in ("a", "b") else view.without_repeats().shape[-2:]
        packed = self._repacked(view[..., : lines[0], : lines[1]]).merge_leading(view.ndim - 2)
        assert packed is not None
        return packed.broadcast_to((packed.shape[0], *view.shape[-2:]))

    def _aligned(self, name: str, value: View) -> View:
        if value.is_aligned:
            return value
        self.copies[name] = f"its elements do not start on multiples of {value.itemsize} bytes"
        core = value.without_repeats()
        packed = self.program.allocate(core.size * core.itemsize).view(core.dtype)
        packed = packed.restride(core.shape, row_major_strides(core.shape, core.itemsize))
        self.program.add(copy_launches(packed, core))
        return packed.broadcast_to(value.shape)

    def _block_scales(self, product: Product) -> tuple[View, View]:
        geometry, k = product.geometry, product.operands[0].shape[-1]
        shapes, scales = block_scale_shapes(geometry.m, geometry.n, k), []
        for port, scale, shape in zip(SCALES, product.block_scales, shapes, strict=True):
            if scale is None:
                scale = self.program.constant(np.float32(1)).restride(shape, (0, 0))
            else:
                prepare = self._one_batch_axis if scale.ndim > 2 else self._aligned
                scale = prepare(port.name, scale)
            if scale.dtype != np.float32:
                self.copies[port.name] = "the kernel takes block scales as float32"
                narrow = scale if scale.merge_leading(scale.ndim - 1) else self._repacked(scale)
                scale = self._padded(scale.shape, np.dtype(np.float32))
                self.program.add([widen_launch(scale, narrow)])
            scales.append(scale)
        return scales[0], scales[1]

    def _choose(self, problems: list[Problem], backend: Backend) -> tuple[GemmConfig, str]:
        config, split_k = self._options.config, self._options.split_k
        if config is not None:
            check_family(config, problems[0].b_type)
            return _with_split(config, split_k), "it was asked for"
        if isinstance(problems[0].b_type, Packing):
            return choose_quantized(problems, backend, split_k)
        tuned = tuning.lookup(problems, backend) if split_k is None else None
        if not tuned and has_scaled_rule(problems, backend):
            return choose_scaled(problems[0], backend, split_k)
        return tuned or choose(problems, backend, split_k)

    def _readable(self, problems: list[Problem], config: GemmConfig) -> list[Problem]:
        """The problems, with the operands repacked that the kernel cannot read."""
        first, count = problems[0], len(problems[0].bs)
        if len(problems) == count == 1:
            if can_read(config, first.a, first.a_type) and can_read(config, first.b, first.b_type):
                return problems
        lefts = self._in_one_order("a", [x.a for x in problems], first.a_type, config)
        rights = self._in_one_order("b", [b for x in problems for b in x.bs], first.b_type, config)
        return [
            problem.with_operands(lefts[i], *rights[i * count : (i + 1) * count])
            for i, problem in enumerate(problems)
        ]

    def _in_one_order(
        self, name: str, views: list[View], kind: ElementType, config: GemmConfig
    ) -> list[View]:
        """All the As or all the Bs of a launch, which reads them in one order."""
        readable = {i: can_read(config, view, kind) for i, view in enumerate(views) if view.size}
        along_k = {i for i in readable if readable[i] and views[i].has_aligned_rows(16)}
        if all(readable.values()) and len(along_k) in (0, len(readable)):
            return views
        for index in sorted(readable.keys() - along_k):
            view = views[index]
            self.copies[name] = _why_unreadable(view, readable[index])
            once = view[:1] if view.strides[0] == 0 else view
            views[index] = self._repacked(once).broadcast_to(view.shape)
        return views

    def _repacked(self, view: View) -> View:
        packed = self._padded(view.shape, view.dtype)
        self.program.add(repack_launches(packed, view))
        return packed

    def _padded(self, shape: Shape, dtype: np.dtype) -> View:
        """Workspace for a row-major array with aligned rows."""
        pitch = padded_pitch(max(shape[-1], 1) * dtype.itemsize)
        size = math.prod(shape[:-1]) * pitch if shape[-1] else 0
        strides = (*row_major_strides(shape[:-1], pitch), dtype.itemsize)
        return self.program.allocate(size).view(dtype).restride(shape, strides)


def _by_epilogue(problems: list[Problem]) -> Iterable[list[Problem]]:
    """The problems that can share a launch: all, unless only some have a bias, say."""
    if len(problems) == 1:
        return [problems]
    is_mixed = not all(problem.fusion.is_bare for problem in problems)
    launches: dict[Any, list[Problem]] = {}
    digest = cache(fingerprint)  # Most groups have equal trees, and a digest takes 0.3 ms.
    for problem in problems:
        if is_mixed and isinstance(problem.fusion, Fusion) and problem.fusion.is_bare:
            problem = replace(problem, fusion=replace(problem.fusion, is_bare=False))
        try:
            key = digest(problem.fusion)
        except TypeError:  # A user's node may not be hashable.
            key = fingerprint(problem.fusion)
        scales = problem.has_column_scales, *(x.ndim for x in problem.block_scales or ())
        launches.setdefault((key, scales), []).append(problem)
    return launches.values()


def _fold_batch_into_rows(
    operands: list[View], results: list[View], inputs: dict[str, Any]
) -> tuple[list[View], list[View], dict[str, Any]]:
    """Many As times one B is one tall A times B, which wastes less of each tile."""
    (a, *bs), arrays = operands, {name: x for name, x in inputs.items() if isinstance(x, View)}
    batch, rows, _ = a.shape
    if batch == 1 or any(b.strides[0] for b in bs) or batch * rows > MAX_EXTENT:
        return operands, results, inputs
    merged = [view.merge_leading(2) for view in (a, *results, *arrays.values())]
    a, *tall = [view[None] for view in merged if view] or [a]
    if not all(merged):
        return operands, results, inputs
    arrays = dict(zip(arrays, tall[len(results) :], strict=True))
    return [a, *(b[:1] for b in bs)], tall[: len(results)], inputs | arrays


def _with_split(config: GemmConfig, split_k: Any) -> GemmConfig:
    if split_k in (None, config.split_k) or (split_k, config.schedule) == ("stream", "stream_k"):
        return config
    if config.schedule not in ("data_parallel", "persistent"):
        raise ValueError(
            f"split_k is {split_k!r}, but config has schedule {config.schedule!r} with "
            f"split_k={config.split_k}; give only one"
        )
    if split_k == "stream":
        return replace(config, schedule="stream_k")
    return replace(config, schedule="split_k_serial", split_k=int(split_k))


def _why_unreadable(view: View, is_readable_alone: bool) -> str:
    if is_readable_alone:
        return "the launch's other such operands have another memory order"
    if view.has_aligned_rows(1):
        return "its rows along K do not all start on multiples of 16 bytes"
    if view.T.has_aligned_rows(16):
        return "this kernel reads this type only along K"
    return "it has no contiguous axis whose lines all start on multiples of 16 bytes"
