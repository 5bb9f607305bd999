"""`gemm`, `grouped_gemm` and `plan`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from cutlass_edu.device.call import run
from cutlass_edu.device.options import Options
from cutlass_edu.device.plans import Plan
from cutlass_edu.epilogue.formulas import Arguments, Keywords, formula_for
from cutlass_edu.kernel import GemmConfig

_NO_ACTIVATION = Keywords(None)


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    activation: str | Callable[..., Any] | None = None,
    aux: Any = None,
    epilogue: Any = None,
    inputs: Mapping[str, Any] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    tf32: bool = False,
    accumulate: Literal["promoted", "fast"] = "promoted",
    split_k: int | Literal["stream"] | None = None,
    config: GemmConfig | None = None,
    stream: Any = None,
    backend: Any = None,
) -> Any:
    """Compute ``activation(alpha * (scale_a * a) @ (scale_b * b) + beta * c + bias)``.

    Arrays may come from NumPy, PyTorch, CuPy, JAX, Numba or any DLPack producer, with any strides,
    and must all be on one device. Shapes follow ``np.matmul``.

    Args:
        a: (..., M, K) of float64, float32, float16, bfloat16, fp8, int8 or uint8.
        b: (..., K, N) of the same type; the two fp8 types may be mixed. With a custom
            epilogue, also a pair of such arrays. If `a` has 16 bits, also a `QuantizedMatrix`.
        c: Broadcasts to the result. It has the result's type or the accumulator's.
        alpha: A number or a one-element array. A host zero never reads `a` or `b`.
        beta: Likewise; 1 by default if there is a `c`. A host zero never reads `c`.
        scale_a: A scalar, or one value per row of `a`; for fp8, also (..., M, ceil(K / 128)).
        scale_b: A scalar, or one per column of `b`; for fp8, also (..., ceil(K / 128), N) or
            (..., ceil(K / 128), ceil(N / 128)).
        bias: One value per column.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", or a scalar function.
        aux: Broadcasts to the result, and gives the activation's second argument.
        epilogue: A functor of `cutlass_edu.epilogue`, in place of alpha, beta and activation.
            Or what `epilogue.custom` makes of a function, in place of c, bias and aux as well.
        inputs: A custom epilogue's, by name: numbers, or arrays that broadcast to the result.
        out: Where to write the result. It may be `c`, or overlap any input. For several results,
            a dictionary by name.
        out_dtype: The result's type. By default `out`'s, or else `a`'s; but bfloat16 for fp8, and
            int32 for integers. It may be a dictionary too.
        tf32: Use the tensor cores for float32, which keep 10 fraction bits of each input.
        accumulate: For fp8: "promoted" adds the tensor core's narrow accumulator into float32 every
            128 of K, and "fast" never does.
        split_k: How many slices to cut K into, or "stream" for stream-K; by default it is chosen.
        config: The kernel to use; by default it is chosen.
        stream: A stream or its handle; by default the current one of `a`'s library. Tensors and
            CuPy arrays must be ready on it.
        backend: "gpu" or "sim", alone or with an architecture, as in "sim:sm_75". By default the
            ``CUTLASS_EDU_BACKEND`` variable, else the GPU if there is one, else the simulator.

    Returns:
        `out`, or a new array of `a`'s library on `a`'s device. Several results are a named tuple.

    Raises:
        ValueError: For a wrong shape, device or option, before anything is written.
        TypeError: For a wrong type, likewise.

    Example:
        >>> import numpy as np
        >>> a, b = np.ones((2, 3), np.float32), np.ones((3, 2), np.float32)
        >>> gemm(a, b, bias=np.float32([1, -5]), activation="relu", backend="sim").tolist()
        [[4.0, 0.0], [4.0, 0.0]]
    """
    if epilogue is None and inputs is None:  # The usual call, spelled out because that is quicker.
        values = a, b, c, alpha, beta, scale_a, scale_b, bias, aux, out
        formula = _NO_ACTIVATION if activation is None else Keywords(activation)
        options = formula, (out_dtype,), tf32, accumulate, split_k, config, backend, False
        return run(values, Options._make(options), stream)[0]
    arguments, chosen = _sort(locals(), b, is_grouped=False)
    return chosen.formula.package(run(chosen.formula.values(arguments), chosen, stream))


def grouped_gemm(a: Sequence[Any], b: Sequence[Any], c: Any = None, **keywords: Any) -> list[Any]:
    """Compute several products of different shapes, and the same types, in one launch.

    If their epilogues differ in kind, as when only some have a bias, each kind gets a launch.

    Args:
        a: A list of arrays.
        b: A list of as many arrays, or of pairs of them.
        c: A list of as many, or one array for every group.
        **keywords: As for `gemm`. `out` is a list. `alpha`, `beta`, `scale_a`, `scale_b`, `bias`
            and `aux`, and the members of `inputs`, are lists, or one value for every group.

    Returns:
        A list of what `gemm` would give for each.

    Example:
        >>> import numpy as np
        >>> a = [np.ones((m, 4), np.float32) for m in (1, 0, 2)]
        >>> [d.shape for d in grouped_gemm(a, [np.ones((4, 3), np.float32)] * 3, backend="sim")]
        [(1, 3), (0, 3), (2, 3)]
    """
    arguments = _with_defaults(a, b, c, keywords)
    out = arguments["out"]
    outs = out.values() if isinstance(out, Mapping) else [out]
    for name, given in ("a", a), ("b", b), *(("out", x) for x in outs if x is not None):
        if not isinstance(given, list | tuple):
            raise TypeError(f"{name} must be a list of arrays, not {type(given).__name__}")
    arguments, options = _sort(arguments, b[0] if b else None, is_grouped=True)
    formula, values = options.formula, []
    for group in range(len(a) or len(b)):
        own = {name: _of_group(name, arguments[name], group, len(a)) for name in formula.changeable}
        values += formula.values(arguments | own)
    if not a:
        options.check()
        return []
    results, count = run(values, options, arguments["stream"]), len(formula.results)
    return [formula.package(results[i : i + count]) for i in range(0, len(results), count)]


def _of_group(name: str, given: Any, group: int, groups: int) -> Any:
    """One group's share of an argument: of a list, of a dictionary of lists, or the one for all."""
    if isinstance(given, Mapping):
        return {key: _of_group(key, value, group, groups) for key, value in given.items()}
    if not isinstance(given, list | tuple):
        return given
    if len(given) != groups:
        raise ValueError(f"a has {groups} groups, but {name} has {len(given)}")
    return given[group]


def plan(a: Any, b: Any, c: Any = None, **keywords: Any) -> Plan:
    """Check `gemm`'s arguments and choose its kernel, without running it.

    Print the result to see which kernel, why, and what is repacked. Call it to run it.

    Example:
        >>> import numpy as np
        >>> a = np.ones((8, 8), np.float32)
        >>> ready = plan(a, a, alpha=2, backend="sim")
        >>> ready.config.family, float(ready(a, a)[0, 0])
        ('simt', 16.0)
    """
    arguments, options = sort_keywords(a, b, c, keywords)
    return Plan(arguments, options, arguments["stream"])


def sort_keywords(a: Any, b: Any, c: Any, keywords: dict[str, Any]) -> tuple[Arguments, Options]:
    """Every argument of a call of `gemm`, by name; and the options among them."""
    return _sort(_with_defaults(a, b, c, keywords), b, is_grouped=False)


_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(gemm).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


def _with_defaults(a: Any, b: Any, c: Any, keywords: dict[str, Any]) -> Arguments:
    if unknown := keywords.keys() - _DEFAULTS.keys():
        raise TypeError(f"unknown keyword {min(unknown)!r}; gemm's are {', '.join(_DEFAULTS)}")
    return _DEFAULTS | keywords | {"a": a, "b": b, "c": c}


def _sort(arguments: Arguments, b: Any, is_grouped: bool) -> tuple[Arguments, Options]:
    """Find the options among `gemm`'s arguments. `b` is one product's B, or its pair of them."""
    formula, arguments = formula_for(arguments, b)
    plain = [arguments[name] for name in Options._fields[2:-1]]
    out_dtypes = formula.out_dtypes(arguments["out_dtype"])
    return arguments, Options._make((formula, out_dtypes, *plain, is_grouped))
