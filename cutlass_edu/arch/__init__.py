"""The GPU's instructions. Each is declared once, with its PTX and its meaning on a CPU."""

from cutlass_edu.arch.arithmetic import (
    add,
    add_f64,
    ex2_approx,
    fma,
    fma_f16,
    fma_f16x2,
    fma_f64,
    max_nan,
    mul,
    mul_f16,
    mul_f16x2,
    mul_f64,
    rcp_approx,
    tanh_approx,
)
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
from cutlass_edu.arch.convert import (
    bf16_to_f32,
    bits_to_f32,
    f16_to_f32,
    f32_to_bf16,
    f32_to_bf16x2,
    f32_to_bits,
    f32_to_e4m3x2,
    f32_to_e5m2x2,
    f32_to_f16,
    f32_to_f16x2,
    f32_to_s32,
    f64_to_f32,
    f64_to_s32,
    s32_to_s8x2,
    s32_to_u8x2,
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
from cutlass_edu.arch.mma import Mma, mma_table
from cutlass_edu.arch.outer_product import outer_product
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
    "Mma", "mma_table", "outer_product",
    "TensorMap", "add", "add_f64", "async_proxy_fence", "bf16_to_f32", "bits_to_f32",
    "claim_registers", "cluster_rank", "cluster_sync", "constant_load", "cp_async",
    "cp_async_commit", "cp_async_wait", "ex2_approx", "f16_to_f32", "f32_to_bf16", "f32_to_bf16x2",
    "f32_to_bits", "f32_to_e4m3x2", "f32_to_e5m2x2", "f32_to_f16", "f32_to_f16x2", "f32_to_s32",
    "f64_to_f32", "f64_to_s32", "fma", "fma_f16", "fma_f16x2", "fma_f64", "global_load",
    "global_store", "instruction", "ldmatrix", "let_next_kernel_start", "matrix_descriptor",
    "max_nan", "mbarrier_arrive", "mbarrier_arrive_at", "mbarrier_arrive_expecting",
    "mbarrier_init", "mbarrier_init_fence", "mbarrier_wait", "mul", "mul_f16", "mul_f16x2",
    "mul_f64", "named_barrier_arrive", "named_barrier_sync", "rcp_approx", "release_registers",
    "s32_to_s8x2", "s32_to_u8x2", "shared_address", "shared_buffer", "shared_load", "shared_store",
    "sm_version", "stmatrix", "tanh_approx", "tensor_map_acquire", "tensor_map_prefetch",
    "tma_load", "tma_load_multicast", "tma_store", "tma_store_commit", "tma_store_wait",
    "wait_for_previous_kernel", "warp_uniform", "wgmma", "wgmma_accumulator_layout", "wgmma_commit",
    "wgmma_fence", "wgmma_wait",
]  # fmt: skip

extend_numba()
