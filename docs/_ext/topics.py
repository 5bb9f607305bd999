"""The headings of the API's long pages, with what most readers want first.

Each heading takes the names that are written in some files, given as patterns.
"""

import fnmatch
from collections.abc import Mapping

import griffe

TOPICS = {
    "kernel": {
        "Kernels": "tiled warp_specialized",
        "Schedulers": "schedulers turns",
        "Adding up slices of K": "reduction",
        "Families": "family problem",
    },
    "epilogue": {
        "A function of your own": "user_function activations",
        "CUTLASS's functors": "functors output_op",
        "Trees": "tree nodes ports fusion",
        "Storing a tile": "store direct staged",
    },
    "threadblock": {
        "What a kernel and a mainloop agree on": "protocols work operands",
        "Mainloops in which every thread copies": "mainloop double_buffered multistage",
        "Mainloops with a producer": "warp_specialized promoting block_scaled",
        "Loaders": "tile_copy tma_copy",
        "Shared memory and pipelines": "storage pipeline",
    },
    "arch": {
        "Loads, stores and copies": "memory",
        "Barriers, warps and clusters": "barriers",
        "Tensor cores: mma.sync": "mma",
        "Tensor cores: wgmma": "warpgroup_mma",
        "TMA": "tensor_map tma",
        "Arithmetic": "arithmetic pairs outer_product",
        "Conversions": "convert",
        "An instruction of your own": "instruction parts",
    },
    "layout": {
        "Layouts and swizzles": "layout swizzle",
        "Tensors": "tensor",
        "The algebra": "algebra",
    },
    "runtime": {
        "Launching": "launcher arguments",
        "Compiling": "compiler",
        "Arrays": "arrays own_array",
        "Backends, and their errors": "backend advice",
    },
    "sim": {
        "Running a kernel": "launch patching progress",
        "Reports": "report timeline source",
        "Faults": "errors forgiving",
        "Estimating its time": "model result",
    },
    "sim.machine": {
        "Threads and memory": "machine cuda records registers register_pool",
        "Barriers and collectives": "meetings mbarriers",
        "Copies and tensor cores": "copies tensor_cores",
    },
    "torch": {
        "Swapping a model's layers": "swapping ahead",
        "Operators": "operators feed_forward grouped activations",
        "Layers": "layers quantized",
    },
    "ladder": {
        "The rungs": "ladder rung rung[0-9]* capstone_kernel",
        "The library's kernels, as rungs": "library",
    },
}


def by_topic(module: str, things: Mapping[str, griffe.Object]) -> dict[str, list[str]]:
    """A module's names under their headings. A module with no topics has one empty heading."""
    if module not in TOPICS:
        return {"": list(things)}
    found = {
        title: [
            name
            for pattern in patterns.split()
            for name, thing in things.items()
            if fnmatch.fnmatchcase(thing.module.name, pattern)
        ]
        for title, patterns in TOPICS[module].items()
    }
    if lost := things.keys() - {name for names in found.values() for name in names}:
        raise ValueError(f"docs/_ext/topics.py has no heading in {module} for {sorted(lost)}")
    return found
