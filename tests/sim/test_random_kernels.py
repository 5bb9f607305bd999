"""Random kernels give on the simulator what they give on a GPU.

With no GPU, they are held to its recording, to the types that Numba infers for a GPU, and to the
values of Numba's code for a CPU.
"""

from pathlib import Path

import numba
import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu.sim.language.typed import dtype_of
from tests.sim.random_kernels import ROWS, SEEDS, TYPES, ULPS, Program

RECORDING = Path(__file__).parents[1] / "data" / "h100_random_kernels.npz"
SOME_SEEDS = [
    pytest.param(seed, marks=pytest.mark.slow if seed < 3 else pytest.mark.exhaustive)
    for seed in SEEDS
]


def simulated_types(program):
    found = {}

    class Note:  # An object, which the simulator calls as it is.
        def __call__(self, line, value):
            found.setdefault(int(line), set()).add(dtype_of(value).name)

    ce.sim.run(program.function(note=Note()), 1, ROWS, *program.outputs(), *program.inputs)
    return [found[line] for line in sorted(found)]


def require_agreement(program, expected, lines):
    (whole, reals), types, wrong = program.run("sim"), simulated_types(program), []
    for n, line in enumerate(program.lines):
        ours, theirs = (whole, expected[0]) if line.results == "whole" else (reals, expected[1])
        ours, theirs = ours[:, n], theirs[:, n]
        agrees = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        if not line.is_exact:
            precision = np.finfo(min(types[n]))
            agrees |= np.isclose(
                ours, theirs, ULPS * precision.eps, ULPS * precision.smallest_subnormal
            )
        if line in lines and not agrees.all():
            row = np.argmin(agrees)
            wrong.append(f"{line.text} in row {row}: {ours[row]}, and not {theirs[row]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_values_are_the_gpus(seed):
    program = Program(seed)
    require_agreement(program, program.run("gpu"), program.lines)


@pytest.mark.parametrize("seed", SEEDS)
def test_values_are_those_recorded_on_an_h100(seed):
    program, recording = Program(seed), np.load(RECORDING)
    texts = [line.text for line in program.lines]
    assert recording[f"{seed}/lines"].tolist() == texts, "the kernels have changed: record again"
    require_agreement(
        program, [recording[f"{seed}/whole"], recording[f"{seed}/reals"]], program.lines
    )


@pytest.mark.parametrize("seed", SOME_SEEDS)
def test_values_are_those_of_numbas_code_for_a_cpu(seed):
    program = Program(seed)
    expected = program.outputs()
    inputs = [
        None if name == "float16" else x for name, x in zip(TYPES, program.inputs, strict=True)
    ]
    numba.njit(program.function(for_cpu=True), error_model="numpy")(*expected, *inputs)
    require_agreement(program, expected, [line for line in program.lines if line.on_cpu])


@pytest.mark.parametrize("seed", SOME_SEEDS)
def test_it_compiles_and_its_types_are_those_that_numba_infers(seed, monkeypatch, tmp_path):
    from numba.cuda.core import typed_passes

    inferred, infer = {}, typed_passes.type_inference_stage

    def infer_and_keep(*args, **keywords):
        result = infer(*args, **keywords)
        inferred.update(result.typemap)
        return result

    monkeypatch.setattr(typed_passes, "type_inference_stage", infer_and_keep)
    monkeypatch.setenv("CUTLASS_EDU_CACHE", str(tmp_path))
    program = Program(seed)
    arguments = (*program.outputs(), *program.inputs)
    assert ce.runtime.compile_kernel(cuda.jit(program.function()), arguments).cubin
    wrong = [
        f"{line.text}: {found}, and not {kind}"
        for n, (line, found) in enumerate(zip(program.lines, simulated_types(program), strict=True))
        if found != {kind := str(inferred[f"value_{n}"])}
    ]
    assert not wrong, "\n".join(wrong)
