"""The GPU's instructions. Each is declared once, with its PTX and its meaning on a CPU."""

from cutlass_edu.arch.barriers import (
    async_proxy_fence,
    claim_registers,
    cluster_rank,
    cluster_sync,
    let_next_kernel_start,
    mbarrier_arrive,
    mbarrier_arrive_at,
    mbarrier_arrive_expecting,
    mbarrier_init,
    mbarrier_init_fence,
    mbarrier_wait,
    named_barrier_arrive,
    named_barrier_sync,
    release_registers,
    wait_for_previous_kernel,
    warp_uniform,
)
from cutlass_edu.arch.memory import (
    constant_load,
    cp_async,
    cp_async_commit,
    cp_async_wait,
    global_load,
    global_store,
    ldmatrix,
    shared_address,
    shared_buffer,
    shared_load,
    shared_store,
    stmatrix,
)
from cutlass_edu.arch.tma import (
    tensor_map_acquire,
    tensor_map_prefetch,
    tma_load,
    tma_load_multicast,
    tma_store,
    tma_store_commit,
    tma_store_wait,
)
from cutlass_edu.arch.warpgroup_mma import (
    matrix_descriptor,
    wgmma,
    wgmma_accumulator_layout,
    wgmma_commit,
    wgmma_fence,
    wgmma_wait,
)
from cutlass_edu.runtime.compat import extend_numba
from cutlass_edu.runtime.instruction import instruction
from cutlass_edu.runtime.parts import sm_version
from cutlass_edu.runtime.tensor_map import TensorMap

__all__ = [
    "TensorMap", "async_proxy_fence", "claim_registers", "cluster_rank", "cluster_sync",
    "constant_load", "cp_async", "cp_async_commit", "cp_async_wait", "global_load", "global_store",
    "instruction", "ldmatrix", "let_next_kernel_start", "matrix_descriptor", "mbarrier_arrive",
    "mbarrier_arrive_at", "mbarrier_arrive_expecting", "mbarrier_init", "mbarrier_init_fence",
    "mbarrier_wait", "named_barrier_arrive", "named_barrier_sync", "release_registers",
    "shared_address", "shared_buffer", "shared_load", "shared_store", "sm_version", "stmatrix",
    "tensor_map_acquire", "tensor_map_prefetch", "tma_load", "tma_load_multicast", "tma_store",
    "tma_store_commit", "tma_store_wait", "wait_for_previous_kernel", "warp_uniform", "wgmma",
    "wgmma_accumulator_layout", "wgmma_commit", "wgmma_fence", "wgmma_wait",
]  # fmt: skip

extend_numba()
