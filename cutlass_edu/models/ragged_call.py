"""A call with offsets: one more port, and the checks and choices that differ from `gemm`'s.

The rest is `gemm`'s own: it sees the groups as a batch, whose matrices share A.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cutlass_edu.device.cost import Workload, estimate_each
from cutlass_edu.device.options import Options
from cutlass_edu.device.planner import Planner
from cutlass_edu.device.prepared import PreparedCall
from cutlass_edu.device.product import Product, check_product
from cutlass_edu.epilogue.formulas import Arguments, Formula
from cutlass_edu.epilogue.ports import Geometry, Port
from cutlass_edu.kernel import Family, GemmConfig, Problem, TileOrder
from cutlass_edu.kernel.division import ceil_div
from cutlass_edu.kernel.family import FAMILIES
from cutlass_edu.kernel.fitting import is_mn_major
from cutlass_edu.kernel.hopper import HOPPER
from cutlass_edu.kernel.ragged import Ragged
from cutlass_edu.kernel.ragged_assembly import ragged_k_launches, ragged_m_launches
from cutlass_edu.kernel.repack import repack_launches
from cutlass_edu.runtime.arrays import Shape, View, kernel_dtype
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.launcher import Launch
from cutlass_edu.runtime.program import Program
from cutlass_edu.thread.packing import PACKINGS

_OFFSETS = Port("offsets", None)
_WHOLE_TILES = ("data_parallel", "persistent")
_UNEVEN = (0.4, 0.8, 1.2, 1.6)
"""The sizes that the choice of a tile supposes the groups to have, as multiples of their mean."""

_WIDE = GemmConfig(HOPPER.name, (128, 256, 64), schedule="persistent")


@dataclass(frozen=True)
class RaggedProduct(Product):
    """A product, with its offsets and the axis that they cut: "m" or "k"."""

    offsets: View
    axis: str


class SharedRows(Geometry):
    """The shape of a product whose groups share D's rows, so that D has no axis of groups."""

    def shape(self, axes: str = "mn") -> Shape:
        """The shape, as the caller sees it, of a result that keeps these axes of D."""
        return super().shape(axes)[1:] if "m" in axes else super().shape(axes)

    def as_matrices(self, array: View, axes: str = "mn") -> View:
        """Give a result three axes. One that the groups share has a batch of 1."""
        return super().as_matrices(array[None] if "m" in axes else array, axes)


class RaggedCall(PreparedCall):
    """A checked call with offsets."""

    def _check(self, values: Sequence[Any], options: Options) -> RaggedProduct:
        formula: Any = options.formula
        a, *rest = values
        offsets, b = rest.pop(formula.products), rest[0]
        _check_options(options)
        _check_shapes(a, b, offsets)
        (groups,), axis = offsets.shape, "m" if b.ndim == 3 else "k"
        geometry = SharedRows((groups,), a.shape[0], b.shape[-1], a.shape[1])
        for_each_group = {}
        for i, (port, value) in enumerate(zip(formula.inner.ports[1:], rest, strict=True)):
            if port.is_result and axis == "m":
                rest[i] = _as_batch(port, value, geometry)
            elif _has_row_for_each_group(port, value, geometry):
                rest[i] = value.restride(value.shape[1:], value.strides[1:])  # Also with no group.
                for_each_group[port.name] = value[:, None].broadcast_to(geometry.full_shape)
        shared_a = a.broadcast_to((groups, *a.shape))
        product = check_product([shared_a, *rest], options._replace(formula=formula.inner))
        product = replace(product, inputs=product.inputs | for_each_group)
        if axis == "m":
            product = replace(product, geometry=SharedRows(*product.geometry))
        elif any(product.block_scales):
            raise ValueError("a scale for each 128 of K cannot go with offsets that cut K")
        return RaggedProduct(**vars(product), offsets=offsets, axis=axis)

    def _plan(self, overlapping: bool, options: Options, backend: Backend) -> Planner:
        program = Program(backend, workspace_slot=self._slots)
        return RaggedPlanner(self.products, self._outs, options, program, overlapping)

    def check_size(self) -> None:
        """Refuse work that would keep the simulator busy for too long."""
        from cutlass_edu import sim

        (product,) = self.products
        (groups,), m, n, k, _ = product.geometry
        m, k = (ceil_div(m, groups or 1), k) if self._cuts_rows else (m, ceil_div(k, groups or 1))
        sim.check_work(groups * max(m, 32) * max(n, 32) * max(k, 32) * (len(product.operands) - 1))

    @property
    def _cuts_rows(self) -> bool:
        return isinstance(self.products[0].geometry, SharedRows)


@dataclass(frozen=True)
class WithOffsets:
    """A `Formula` with a port for the offsets, after the Bs'. All else is the inner formula's."""

    inner: Formula

    prepared_call = RaggedCall
    is_elementwise = False  # Its batch is not one tall matrix.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        """Every argument. A tile reads inputs in the next group's rows, so none may be a result."""
        ports = [port._replace(may_be_result=False) for port in self.inner.ports]
        ports.insert(1 + self.inner.products, _OFFSETS)
        return tuple(ports)

    def key(self) -> Hashable:
        """What is equal for two formulas exactly when they compute the same."""
        return _OFFSETS.name, self.inner.key()

    def values(self, arguments: Arguments) -> list[Any]:
        """The arguments, in the order of `ports`."""
        values = self.inner.values(arguments)
        values.insert(1 + self.inner.products, arguments["offsets"])
        return values


def _check_options(options: Options) -> None:
    if options.split_k not in (None, 1):
        raise ValueError(f"with offsets K is not split, so split_k cannot be {options.split_k!r}")
    if options.config is not None and options.config.schedule not in _WHOLE_TILES:
        raise ValueError(
            f"offsets have a scheduler of their own, so config's schedule must be one of "
            f"{_WHOLE_TILES}, not {options.config.schedule!r}"
        )
    if options.config is not None and options.config.clipped:
        raise ValueError("offsets let a tile start anywhere, so config cannot have clipped=True")


def _check_shapes(a: View, b: View, offsets: View | None) -> None:
    if offsets is None or offsets.dtype != np.int32:
        raise TypeError(f"offsets has type {offsets and offsets.dtype}; cast it to int32")
    if offsets.ndim != 1:
        raise ValueError(f"offsets must have one end for each group, not shape {offsets.shape}")
    if b.dtype in PACKINGS:
        raise TypeError("b cannot be a QuantizedMatrix with offsets; give lists of groups instead")
    shapes = f"a has shape {a.shape} and b {b.shape}"
    if a.ndim != 2 or b.ndim not in (2, 3):
        raise ValueError(
            f"{shapes}, but with offsets a must be (M, K), and b (groups, K, N) or (K, N)"
        )
    if a.shape[1] != b.shape[-2]:
        raise ValueError(f"{shapes}, whose inner extents {a.shape[1]} and {b.shape[-2]} differ")
    if b.ndim == 3 and b.shape[0] != offsets.size:
        raise ValueError(f"b has {b.shape[0]} groups, but offsets has {offsets.size}")


def _has_row_for_each_group(port: Port, value: Any, geometry: Geometry) -> bool:
    """Whether it is a bias, or a scale of B's columns, of shape (G, N)."""
    shape = getattr(value, "shape", None) if port.name in ("bias", "scale_b") else None
    return port.axes == "n" and shape == (*geometry.batch, geometry.n) and geometry.batch != (1,)


def _as_batch(port: Port, out: View | None, geometry: SharedRows) -> View | None:
    """A result's array as a batch, which is how `check_product` knows it."""
    if out is None or "m" not in (axes := port.axes or ""):
        return out
    if out.shape != (shape := geometry.shape(axes)):
        raise ValueError(f"{port.name} has shape {out.shape}, but the result's is {shape}")
    return out.broadcast_to((*geometry.batch, *shape))


class RaggedPlanner(Planner):
    """Writes the program of a call with offsets."""

    def _problem(self, product: Any, outs: Sequence[View]) -> Problem | None:
        self._axis, self._offsets = product.axis, self._aligned("offsets", product.offsets)
        if product.axis == "m" and not product.offsets.size:
            self._clear([out[0] for out in outs if out.size], product.geometry.m)
            return None
        return super()._problem(product, outs)

    def _clear(self, results: list[View], rows: int) -> None:
        """With no groups at all, every row comes after the last."""
        if results:
            scheduler, program = Ragged(TileOrder((1, 1, 1))), self.program
            schedule = scheduler.with_tables(
                scheduler.schedule((0, rows, 1, 1)), 0, program.allocate
            )
            results = [self._result(x[None])[0].view(kernel_dtype(x.dtype)) for x in results]
            program.add(
                [scheduler.listing(schedule, self._offsets, results, program.backend.sm_count)]
            )

    def _choose(self, problems: list[Problem], backend: Backend) -> tuple[GemmConfig, str]:
        (problem,) = problems
        if self._options.config is not None:
            return self._options.config, "it was asked for"
        family = next(
            family
            for family in FAMILIES.values()
            if family.supports(problem.a_type, problem.b_type, backend)
            and (self._axis == "m" or _reads_mn_major(family, problem))
        )
        groups, m, n, k = problem.shape
        if self._axis == "m":
            used = min(groups, m)
            sizes = [(used, max(round(share * m / used), 1), k) for share in _UNEVEN]
        else:
            sizes = [(groups, m, max(round(share * k / groups), 1)) for share in _UNEVEN]
            problem = problem.with_operands(*map(_mn_major_like, (problem.a, *problem.bs)))
        bs = len(problem.bs)
        work = Workload(
            [(ceil_div(count, len(sizes)), rows, n * bs, depth) for count, rows, depth in sizes],
            problem.a_type, problem.output_bytes / bs, problem.fusion.is_heavy,
            promotes=problem.promote,
        )  # fmt: skip
        by_tma = family is HOPPER and problem.block_scales is not None
        configs = [
            replace(config, schedule=family.schedule, tma_scales=by_tma)
            for config in family.candidates(problem, backend)
            if config.cluster[0] * config.cluster[1] <= backend.sm_count and not config.clipped
        ]
        if self._axis == "m" and _WIDE in configs and _fills_wide_tiles(problem, backend):
            return _WIDE, "the groups are large enough for the tile that loads least"
        best = configs[estimate_each(configs, work, backend).cycles.argmin()]
        return best, f"of {len(configs)} candidates this is estimated fastest for uneven groups"

    def _launches(self, problems: list[Problem], config: GemmConfig) -> list[Launch]:
        backend, allocate, depth = self.program.backend, self.program.allocate, problems[0].shape[3]
        if self._axis == "m":
            (problem,) = self._readable([self._with_k_major_a(*problems)], config)
            return ragged_m_launches(config, problem, self._offsets, backend, allocate)
        if depth == 0:  # Every group is empty, whatever the offsets say.
            return super()._launches(problems, config)
        (problem,) = problems
        if not _reads_mn_major(FAMILIES[config.family], problem):
            raise ValueError(
                f"the {config.family} family reads {problem.a_type} only along K, so it cannot "
                "start a group at any K; leave config out"
            )
        operands = zip(("a", "b", "b"), (problem.a, *problem.bs), strict=False)
        problem = problem.with_operands(*(self._mn_major(*x, problem, config) for x in operands))
        return ragged_k_launches(config, problem, self._offsets, depth, backend, allocate)

    def _with_k_major_a(self, problem: Problem) -> Problem:
        """A group may start at any row, and a kernel's loads must start on 16 bytes."""
        a = problem.a
        if not a.size or a.has_aligned_rows(16):
            return problem
        self.copies["a"] = "a group may start at any row, so each must be contiguous, on 16 bytes"
        return problem.with_operands(self._repacked(a[:1]).broadcast_to(a.shape), *problem.bs)

    def _mn_major(self, name: str, view: View, problem: Problem, config: GemmConfig) -> View:
        """An operand (groups, M or N, K) as `ragged_k_launches` needs it: itself, or a copy."""
        (groups, extent, k), least = view.shape, 2 * config.tile[2]
        if (
            k >= least
            and is_mn_major(view)
            and FAMILIES[config.family].can_read(view, problem.a_type)
        ):
            return view
        self.copies[name] = (
            "a group may start at any K, so each K must start a row of memory, on 16 bytes"
            if k >= least
            else f"K is less than two K tiles of {config.tile[2]}"
        )
        rows = self._padded((1, max(k, least), extent), view.dtype)
        self.program.add(repack_launches(rows[:, :k], view[:1].T))
        return rows.T.broadcast_to((groups, extent, max(k, least)))


def _fills_wide_tiles(problem: Problem, backend: Backend) -> bool:
    """Whether the mean group fills over half a `_WIDE` tile, and every block gets at least two.

    Each expert's weights come from device memory, and few tiles share them. On an H100 the
    narrower tiles that the cost model prefers are then slower, by up to a tenth.
    """
    (groups, rows, n, _), (height, width, _) = problem.shape, _WIDE.tile
    columns = n * len(problem.bs)
    across = ceil_div(columns, width)
    is_large = rows > groups * height // 2 and rows // height * across >= 2 * backend.sm_count
    return is_large and across * width <= 1.125 * columns


def _mn_major_like(view: View) -> View:
    """A made-up operand of this one's type, which is contiguous along M or N."""
    groups, extent, k = view.shape
    rows = View.placeholder((1, max(k, 2), extent + 16 - extent % 16), view.dtype)
    return rows.T[:, :extent].broadcast_to((groups, extent, max(k, 2)))


def _reads_mn_major(family: Family, problem: Problem) -> bool:
    return family.can_read(_mn_major_like(problem.a), problem.a_type)
