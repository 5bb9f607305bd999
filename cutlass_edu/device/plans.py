"""What `plan` gives."""

from collections.abc import Mapping
from typing import Any

from cutlass_edu.device.call import Call, run
from cutlass_edu.device.options import Options
from cutlass_edu.epilogue.formulas import Arguments
from cutlass_edu.kernel import GemmConfig, Problem
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.compiling.compiler import CompiledKernel
from cutlass_edu.runtime.launcher import Launch
from cutlass_edu.warp.shared_operand import ExtentError


class Plan:
    """How `gemm` would compute a product. Print it for a summary; call it to run it.

    Attributes:
        backend: Where it runs.
        config: The kernel, or None if the result is empty.
        reason: Why that kernel.
        problems: The product as the chooser saw it, if there is one.
        repacked: For each argument that is copied on the device, why.
        workspace_bytes: The temporary memory that each call takes from the array library.
        launches: Every launch of a call, in order, on arrays at made-up addresses.
    """

    def __init__(self, operands: Arguments, options: Options, stream: Any) -> None:
        call = Call(options.formula.values(operands), options, stream)
        planner, _ = call.prepared.route(options, call.overlaps)
        self.backend: Backend = call.prepared.backend
        self.config: GemmConfig | None = planner.config
        self.reason: str = planner.reason
        self.problems: tuple[Problem, ...] = tuple(planner.problems)
        self.repacked: dict[str, str] = dict(planner.copies)
        self.workspace_bytes: int = planner.program.workspace_bytes
        self.launches: tuple[Launch, ...] = tuple(planner.program.launches)
        self._product = call.prepared.products[0]
        self._operands, self._stream = operands | {"a": None, "b": None}, stream
        self._options, self._asked = options._replace(config=self.config, split_k=None), options

    def __call__(self, a: Any, b: Any, c: Any = None, *, stream: Any = None, **changes: Any) -> Any:
        """Run the chosen kernel on these arrays, with the other arguments as planned.

        Args:
            a: As for `gemm`. The kernel suits the planned shapes, and is right for any. Only
                if its tile cannot take their memory order is another chosen.
            b: Likewise.
            c: In place of the planned one.
            stream: Likewise.
            **changes: Other values of out, alpha, beta, scale_a, scale_b, bias or aux; or
                of some of the inputs.
        """
        formula = self._options.formula
        if c is not None:
            changes["c"] = c
        if unknown := changes.keys() - formula.changeable:
            raise TypeError(f"{min(unknown)} cannot be changed once a call is planned")
        if isinstance(changes.get("inputs"), Mapping):
            changes["inputs"] = {**(self._operands["inputs"] or {}), **changes["inputs"]}
        values = formula.values(self._operands | changes | {"a": a, "b": b})
        stream = self._stream if stream is None else stream
        try:
            return formula.package(run(values, self._options, stream))
        except ExtentError:  # A tile that was fitted to one memory order may not take another.
            return formula.package(run(values, self._asked, stream))

    def compile(self) -> list[CompiledKernel]:
        """The machine code of each launch. A simulated backend's needs no GPU."""
        return [launch.compile(self.backend) for launch in self.launches]

    def __repr__(self) -> str:
        product = self._product
        batch = product.geometry.batch
        extents = " x ".join(
            map(str, (*product.geometry.full_shape, product.operands[0].shape[-1]))
        )
        lines = [
            f"{extents} ({'batch, ' * bool(batch)}M, N, K), {product.types}, on the {self.backend}",
            f"  kernel     {self.config}",
            f"  because    {self.reason}",
            *(f"  repacks    {name}: {why}" for name, why in self.repacked.items()),
        ]
        if self.workspace_bytes:
            lines.append(f"  workspace  {self.workspace_bytes:,} bytes")
        return "\n".join(lines)
