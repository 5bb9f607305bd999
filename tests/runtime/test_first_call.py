"""What a first call does, when its kernel is on disk. Nearly all of its time is in these."""

import json
import subprocess
import sys

import pytest

from cutlass_edu.runtime.gpu import toolchain

SCRIPT = """
import gc, json, sys, numpy as np
from importlib import metadata
import cutlass_edu as ce
from cutlass_edu.runtime.compiling import compiler

asked, version, collections = [], metadata.version, []
metadata.version = lambda name: asked.append(name) or version(name)
gc.callbacks.append(lambda *_: collections.append(None))
ce.gemm
seen = {"collections": len(collections), "is_collecting": gc.isenabled()}

compiler._fetch = lambda key: "as if from the disk"
a = np.zeros((4096, 4096), np.float16)
ce.plan(a, a.T, backend="sim").compile()
print(json.dumps(seen | {"asked": asked, "modules": list(sys.modules)}))
"""
NOT_NEEDED = (
    "course", "ladder", "models", "profiler", "timing", "torch", "viz", "runtime.compiling.to_ptx",
    "sim.estimating", "sim.execution.scheduler", "sim.host", "sim.launch", "sim.report",
)  # fmt: skip
MOST_MODULES = 220  # Each costs about a millisecond. Import a new one where it is first needed.


@pytest.mark.slow
@pytest.mark.skipif(not toolchain.is_installed(), reason="needs the CUDA compiler")
def test_it_loads_only_what_it_needs_and_reads_each_version_once():
    seen = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], timeout=300))
    ours = [x.partition(".")[2] for x in seen["modules"] if x.startswith("cutlass_edu.")]
    assert [name for name in ours if name.startswith(NOT_NEEDED)] == []
    assert len(ours) <= MOST_MODULES
    assert seen["asked"].count("numba-cuda") == 1
    assert seen["collections"] <= 4 and seen["is_collecting"]
