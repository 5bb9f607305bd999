"""Measure the constants of `ce.sim.estimate` on an H100, and write them to its ``h100.json``.

    python scripts/measure_constants.py            # on an H100 that is doing nothing else
    python scripts/measure_constants.py --listing  # anywhere: the opcodes of each timed loop

Most microbenchmarks are the body of one kernel, `clocked`, which reads the SM's cycle counter
before and after. Those of the caches' latencies and of DRAM's rate are lesson 02's.
"""

import argparse
import datetime
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, int32, uint32

from cutlass_edu import arch, timing
from cutlass_edu.course import hardware as lesson_02
from cutlass_edu.dtypes import F16, F32, F64
from cutlass_edu.runtime import Backend, Launch, TensorMap, resolve_backend
from cutlass_edu.runtime.instruction import U32Reg, instruction
from cutlass_edu.saving import replacing
from cutlass_edu.sim.estimating import constants, sass
from cutlass_edu.thread import Fragment, device_function, rolled, unrolled

SMS = 132
REST_SECONDS = 0.1  # so that one microbenchmark's heat does not lower the next one's clock
TRIPS, UNROLL = 512, 32
COUNT = TRIPS * UNROLL  # of the instruction that is measured, in each thread
CHAINS = 8  # independent of one another, so that no latency shows
WORDS = 2**21  # 8 MiB, which stays in L2
LONG = 256  # a loop of so many instructions, beside which its own three do not count
BOX_ROWS = 256
FEED_BOXES, FEED_BYTES = 20, 128 * 128  # for each trip round the loop of wgmma
SHARED_BYTES = 160 * 1024  # which also keeps a second block off the SM
MMA = arch.Mma((16, 8, 16), F16, F16)


@instruction("shf.l.wrap.b32 {result}, {x}, {x}, {bits};", pure=True)
def rotate(x: U32Reg, bits: U32Reg) -> U32Reg:
    """An instruction of the integer pipe that the compiler cannot combine with the next."""
    return (x << bits % 32 | x >> 32 - bits % 32) & 0xFFFFFFFF


@cuda.jit
def clocked(body: Any, data: Any, sink: np.ndarray, cycles: np.ndarray) -> None:
    """Count the cycles that a block takes over `body`, whose result keeps its work alive."""
    cuda.syncthreads()
    start = lesson_02._cycle_count()
    sink[cuda.grid(1)] = body(data)
    cuda.syncthreads()
    cycles[cuda.blockIdx.x] = lesson_02._cycle_count() - start


@cuda.jit
def empty() -> None:
    """Nothing, so that only starting it takes time."""


def chains_of(operation: Any, dtype: Any, chains: int = CHAINS, unroll: int = UNROLL) -> Any:
    """A body that applies ``operation(value, operand)`` to each of so many values in turn."""

    @device_function
    def body(data: np.ndarray) -> Any:
        values, operand, total = Fragment(chains, dtype), data[cuda.threadIdx.x], data[0]
        for i in unrolled(chains):
            values[i] = data[cuda.threadIdx.x + i + 1]
        for _ in rolled(0, COUNT // unroll):
            for i in unrolled(unroll):
                values[i % chains] = operation(values[i % chains], operand)
        for i in unrolled(chains):
            total += values[i]
        return total

    return body


def mma_chains(chains: int) -> Any:
    """A body whose ``mma.sync`` add into so many accumulators in turn."""

    @device_function
    def body(data: np.ndarray) -> Any:
        acc, a, b = Fragment((chains, 4), F32), Fragment(8, F16), Fragment(4, F16)
        for i in unrolled(chains):
            arch.global_load(acc[i], data, 4 * i)
        arch.global_load(a, data, 4 * cuda.threadIdx.x)
        arch.global_load(b, data, 2 * cuda.threadIdx.x)
        for _ in rolled(0, TRIPS):
            for i in unrolled(UNROLL):
                MMA(acc[i % chains], a, b)
        total = acc[0, 0]
        for i in unrolled(chains):
            total += acc[i, 1]
        return total

    return body


@device_function
def fed_mmas(data: np.ndarray) -> Any:
    """A warp tile of 64 x 64: eight ``ldmatrix`` for every 32 ``mma.sync``, one step ahead."""
    smem, acc = arch.shared_buffer(8192, uint32), Fragment((4, 8, 4), F32)
    fragments, t = Fragment((2, 8, 8), F16), cuda.threadIdx.x  # (step, A's four then B's, value)
    for i in unrolled(smem.size // 256):
        smem[256 * i + t] = data[256 * i + t]
    cuda.syncthreads()
    acc.fill(0)
    fragments.fill(0)
    for trip in rolled(0, TRIPS // 2):
        first = 4 * (t % 32) + 2048 * (trip & 3)
        for step in unrolled(2):
            for i in unrolled(8):
                arch.ldmatrix(fragments[1 - step, i], smem, first + 128 * (8 * step + i))
            b = fragments[step].reshape(16, 4)
            for i in unrolled(4):
                for j in unrolled(8):
                    MMA(acc[i, j], fragments[step, i], b[8 + j])
    total = acc[0, 0, 0]
    for i in unrolled(4):
        for j in unrolled(8):
            total += acc[i, j, 1]
    return total


def wgmmas(boxes: int) -> Any:
    """m64n256k16 in two warpgroups, while a ninth warp loads so many boxes in each trip.

    The operands are random numbers, which draw far more power than zeros.
    """

    @device_function
    def body(data: Any) -> Any:
        (words, tensor_map), t = data, cuda.threadIdx.x
        smem, acc = arch.shared_buffer(320 * 32, uint32), Fragment(128, F32)  # A's rows, then B's
        ring = arch.shared_buffer((4, FEED_BYTES), np.uint8, offset=48 * 1024)
        full = arch.shared_buffer(1, np.uint64, offset=47 * 1024)
        if t < 256:
            for i in unrolled(smem.size // 256):
                smem[256 * i + t] = words[256 * i + t]
        elif t == 256:
            arch.mbarrier_init(full, 0, 1)
            arch.mbarrier_init_fence()
        arch.async_proxy_fence()
        cuda.syncthreads()
        acc.fill(0)
        if arch.warp_uniform(t // 32) < 8:
            a = arch.matrix_descriptor(arch.shared_address(smem, 0), 0, 1024, 128)
            b = arch.matrix_descriptor(arch.shared_address(smem, 64 * 32), 0, 1024, 128)
            arch.wgmma_fence(acc)
            for _ in rolled(0, TRIPS // 8):
                arch.named_barrier_sync(1, 288)  # keeps the loads in step with the products
                for i in unrolled(UNROLL):
                    arch.wgmma(acc, a + 2 * (i % 4), b + 2 * (i % 4), True, F16, F16)
                arch.wgmma_commit()
                arch.wgmma_wait(1)
            arch.wgmma_wait(0, acc)
            return acc[0]
        for trip in rolled(0, TRIPS // 8):
            arch.named_barrier_sync(1, 288)
            if t == 256:
                arch.mbarrier_arrive_expect_tx(full, 0, boxes * FEED_BYTES)
                for i in unrolled(boxes):
                    box = (boxes * trip + i + 31 * (cuda.blockIdx.x % 12)) & 511
                    corner = int32(box // 8 * 128), int32(box % 8 * 32)
                    arch.tma_load(ring, (i % 4, 0), tensor_map, corner, full, 0)
                arch.mbarrier_wait(full, 0, trip & 1)
            cuda.syncwarp()
        return acc[0]

    return body


@device_function
def barriers(data: np.ndarray) -> Any:
    """One barrier after another."""
    for _ in rolled(0, TRIPS):
        for _ in unrolled(UNROLL):
            cuda.syncthreads()
    return 0


@instruction("ld.volatile.shared.b32 {result}, [{address}];")
def follow(address: U32Reg) -> U32Reg:
    """Load from a raw address, so that no arithmetic comes between one load and the next."""
    raise NotImplementedError("only a GPU runs the microbenchmarks")


@device_function
def shared_links(data: np.ndarray) -> Any:
    """Each load gives the address of the next, which is its own."""
    smem = arch.shared_buffer(1, uint32)
    smem[0] = address = arch.shared_address(smem, 0)
    cuda.syncthreads()
    for _ in rolled(0, TRIPS):
        for _ in unrolled(UNROLL):
            address = follow(address)
    return address


def loads(width: int, stride: int, step: int, words: int, cache: str) -> Any:
    """A body of loads, `stride` words apart from lane to lane and `step` from one to the next."""

    @device_function
    def body(data: np.ndarray) -> Any:
        value, total = Fragment(width, uint32), uint32(0)
        value.fill(0)
        for trip in rolled(0, TRIPS):
            first = (stride * cuda.threadIdx.x + trip * UNROLL * step) & (words - 1)
            for i in unrolled(UNROLL):
                arch.global_load(value, data, first + i * step, cache=cache)
                for word in unrolled(width):
                    total = uint32(total ^ value[word])
        return total

    return body


@device_function
def stores(data: np.ndarray) -> Any:
    """Each lane writes half of a sector, as an epilogue that does not fill them does."""
    value = Fragment(4, uint32)
    value.fill(1)
    for trip in rolled(0, TRIPS // UNROLL):
        first = 8 * (cuda.grid(1) + 4096 * trip) & (WORDS // 2 - 1)
        for i in unrolled(UNROLL):
            arch.global_store(data, first + i * (WORDS // 2 // UNROLL), value)
    return 0


def scattered(is_store: bool) -> Any:
    """A body in which each lane loads or stores one word, in a line of its own that is in L2."""

    @device_function
    def body(data: np.ndarray) -> Any:
        value, total = Fragment(1, uint32), uint32(0)
        value.fill(0)
        for trip in rolled(0, TRIPS // UNROLL):
            first = 8 * (1061 * cuda.grid(1) + 4099 * trip) & (WORDS // 2 - 1)
            for i in unrolled(UNROLL):
                if is_store:
                    arch.global_store(data, first + i * (WORDS // 2 // UNROLL), value)
                else:
                    arch.global_load(
                        value, data, first + i * (WORDS // 2 // UNROLL), cache="global"
                    )
                    total = uint32(total ^ value[0])
        return total

    return body


@device_function
def atomics(data: np.ndarray) -> Any:
    """Every lane adds to one word. The compiler cannot know that, or it would add them up first."""
    at = int32(data[256 + cuda.grid(1)] == 1)
    for _ in rolled(0, 4):
        for _ in unrolled(UNROLL):
            cuda.atomic.add(data, at, 1)
    return 0


def tma_loads(together: int, nbytes: int) -> Any:
    """A body that starts so many copies of a box, waits for them, and does so again."""

    @device_function
    def body(data: Any) -> Any:
        tensor_map, full = data[1], arch.shared_buffer(1, np.uint64)
        smem = arch.shared_buffer((together, 16 * BOX_ROWS), np.uint8, 1024)
        if arch.elect_one():
            arch.mbarrier_init(full, 0, 1)
            arch.mbarrier_init_fence()
            for trip in rolled(0, TRIPS):
                arch.mbarrier_arrive_expect_tx(full, 0, together * nbytes)
                for i in unrolled(together):
                    arch.tma_load(smem, (i, 0), tensor_map, (int32(0), int32(4 * i)), full, 0)
                arch.mbarrier_wait(full, 0, trip & 1)
        return 0

    return body


@device_function
def tile_loads(data: Any) -> Any:
    """Boxes from L2, eight in flight. As in a GEMM, a row or a column of blocks shares each."""
    tensor_map, full = data[1], arch.shared_buffer(2, np.uint64)
    ring = arch.shared_buffer((2, 4, FEED_BYTES), np.uint8, 1024)
    panels = cuda.blockIdx.x // 12, 12 + cuda.blockIdx.x % 12
    if arch.elect_one():
        for stage in unrolled(2):
            arch.mbarrier_init(full, stage, 1)
        arch.mbarrier_init_fence()
        for trip in rolled(0, TRIPS + 2):
            stage = trip & 1
            if trip >= 2:
                arch.mbarrier_wait(full, stage, (trip // 2 - 1) & 1)
            if trip < TRIPS:
                arch.mbarrier_arrive_expect_tx(full, stage, 4 * FEED_BYTES)
                for i in unrolled(4):
                    box = 16 * panels[i % 2] + (2 * trip + i // 2) % 16
                    corner = int32(box // 8 * 128), int32(box % 8 * 32)
                    arch.tma_load(ring, (stage, i, 0), tensor_map, corner, full, stage)
    return 0


class Microbenchmark(NamedTuple):
    """A body, its launch, and the `opcode` of which its timed loop must have `count`."""

    body: Any
    opcode: str
    threads: int
    blocks: int = 1
    dtype: Any = np.uint32
    box: tuple[int, int] | None = None  # If there is one, the body is also given a tensor map.
    count: int = UNROLL

    def launch(self, place: Callable[[np.ndarray], Any]) -> Launch:
        """Its launch, on arrays from `place`. The last argument gets each block's cycles."""
        normal = np.random.default_rng(0).standard_normal(2 * WORDS).astype(np.float16)
        is_bits = self.dtype is np.uint32
        values = normal.view(np.uint32) if is_bits else normal[:WORDS].astype(self.dtype)
        data = place(values)
        if self.box:
            data = data, TensorMap(place(values.reshape(-1, 256)), self.box, swizzle=0)
        sink, cycles = np.zeros(self.blocks * self.threads), np.zeros(self.blocks, np.uint32)
        args = self.body, data, place(sink), place(cycles)
        return Launch(clocked, self.blocks, self.threads, args, SHARED_BYTES)

    def opcodes(self) -> Counter[str]:
        """What its timed loop is made of."""
        compiled = self.launch(np.asarray).compile(resolve_backend("sim"))
        loops = sass.bodies_of(compiled.sass())[1:]
        counts = [Counter(opcode.partition(".")[0] for opcode, _ in loop) for loop in loops]
        return max(counts, key=lambda each: each[self.opcode])


fp32 = device_function(lambda x, y: arch.fma(x, y, y))
fp64 = device_function(lambda x, y: arch.fma_f64(x, y, y))
special = device_function(lambda x, _: arch.ex2_approx(x))

MICROBENCHMARKS = {
    "fp32": Microbenchmark(
        chains_of(fp32, F32, unroll=LONG), "FFMA", 1024, dtype=np.float32, count=LONG
    ),
    "integer": Microbenchmark(chains_of(rotate, uint32, unroll=LONG), "SHF", 1024, count=LONG),
    "fp64": Microbenchmark(chains_of(fp64, F64), "DFMA", 1024, dtype=np.float64),
    "special": Microbenchmark(chains_of(special, F32), "MUFU", 1024, dtype=np.float32),
    "fp32 latency": Microbenchmark(chains_of(fp32, F32, 1), "FFMA", 32, dtype=np.float32),
    "fp64 latency": Microbenchmark(chains_of(fp64, F64, 1), "DFMA", 32, dtype=np.float64),
    "special latency": Microbenchmark(chains_of(special, F32, 1), "MUFU", 32, dtype=np.float32),
    "branch": Microbenchmark(chains_of(fp32, F32, 1, 1), "FFMA", 32, dtype=np.float32, count=1),
    "mma rate": Microbenchmark(mma_chains(CHAINS), "HMMA", 512),
    "mma, fed": Microbenchmark(fed_mmas, "HMMA", 256, SMS, count=2 * UNROLL),
    "mma latency": Microbenchmark(mma_chains(1), "HMMA", 32),
    "wgmma": Microbenchmark(wgmmas(0), "HGMMA", 288, SMS, box=(128, 32)),
    "wgmma, fed": Microbenchmark(wgmmas(FEED_BOXES), "HGMMA", 288, SMS, box=(128, 32)),
    "barrier": Microbenchmark(barriers, "BAR", 256),
    "shared latency": Microbenchmark(shared_links, "LDS", 1),
    # A stride of 33 words puts each lane in a line and a bank of its own.
    "l1 lines": Microbenchmark(loads(1, 33, 33, 4096, "always"), "LDG", 1024),
    "sm loads": Microbenchmark(loads(4, 4, 4096, WORDS // 2, "global"), "LDG", 1024),
    "stores": Microbenchmark(stores, "STG", 1024, SMS),
    "scattered loads": Microbenchmark(scattered(False), "LDG", 1024, SMS),
    "scattered stores": Microbenchmark(scattered(True), "STG", 1024, SMS),
    "atomics": Microbenchmark(atomics, "REDG", 128, SMS),
    "tile loads": Microbenchmark(tile_loads, "UTMALDG", 32, SMS, box=(128, 32), count=4),
    "tma latency": Microbenchmark(tma_loads(1, 16), "UTMALDG", 32, box=(1, 4), count=1),
    "tma rows": Microbenchmark(tma_loads(UNROLL, 16 * BOX_ROWS), "UTMALDG", 32, box=(BOX_ROWS, 4)),
}


class Reading(NamedTuple):
    """One launch's time: a block's in cycles, and the whole launch's in seconds."""

    cycles: float
    seconds: float


def seconds_of(launch: Launch, gpu: Backend) -> float:
    """The time of one launch among many."""
    time.sleep(REST_SECONDS)
    return timing.race({"it": launch.bind(gpu)})["it"].seconds


def take_readings(gpu: Backend) -> dict[str, Reading]:
    """Run each microbenchmark, and the empty kernel on three grids."""
    readings = {}
    for name, microbenchmark in MICROBENCHMARKS.items():
        launch = microbenchmark.launch(cuda.to_device)
        seconds = seconds_of(launch, gpu)
        readings[name] = Reading(float(np.median(launch.args[-1].copy_to_host())), seconds)
    many = Launch(empty, SMS * TRIPS, 32, ())
    grids = {
        "one block": replace(many, grid=1),
        "blocks together": many,
        "blocks in turn": replace(many, block=256, shared_bytes=SHARED_BYTES),
    }
    return readings | {name: Reading(0, seconds_of(each, gpu)) for name, each in grids.items()}


def constants_from(readings: dict[str, Reading], levels: Any) -> constants.Constants:
    """Work the constants out from the readings, and from lesson 02's memory `levels`."""
    launch = readings["one block"].seconds
    cycles = {name: reading.cycles for name, reading in readings.items()}
    seconds = {name: reading.seconds - launch for name, reading in readings.items()}
    clocks = {name: cycles[name] / seconds[name] for name in MICROBENCHMARKS}
    hertz, fed = clocks["special"], FEED_BOXES * FEED_BYTES * (TRIPS // 8) / cycles["wgmma, fed"]
    multiply_adds = 2 * (64 * 256 * 16) * (COUNT // 8) / cycles["wgmma"]
    return constants.Constants(
        clock_hertz=hertz,
        mma_clock_hertz=clocks["mma rate"],
        tensor_clock_hertz=clocks["wgmma"],
        hertz_per_l2_byte=(clocks["wgmma"] - clocks["wgmma, fed"]) / fed,
        launch_seconds=launch,
        block_start_cycles=hertz * seconds["blocks in turn"] / TRIPS,
        block_interval_cycles=hertz * seconds["blocks together"] / TRIPS,
        barrier_cycles=cycles["barrier"] / COUNT,
        fp32_lanes=1024 * COUNT / cycles["fp32"],
        integer_lanes=1024 * COUNT / cycles["integer"],
        fp64_lanes=1024 * COUNT / cycles["fp64"],
        special_lanes=1024 * COUNT / cycles["special"],
        arithmetic_cycles=cycles["fp32 latency"] / COUNT,
        fp64_cycles=cycles["fp64 latency"] / COUNT,
        special_cycles=cycles["special latency"] / COUNT,
        branch_cycles=(cycles["branch"] - cycles["fp32 latency"]) / COUNT,
        wgmma_multiply_adds=multiply_adds,
        mma_extra_cycles=cycles["mma rate"] / COUNT / 4 - 4 * (16 * 8 * 16) / multiply_adds,
        ldmatrix_cycles=(cycles["mma, fed"] / 2 - cycles["mma rate"] / 4) / (8 * TRIPS),
        mma_cycles=cycles["mma latency"] / COUNT,
        shared_cycles=cycles["shared latency"] / COUNT,
        l1_cycles=levels["L1"]["cycles"],
        l1_lines=1024 * COUNT / cycles["l1 lines"],
        l2_cycles=levels["L2"]["cycles"],
        dram_cycles=levels["DRAM"]["cycles"],
        tma_extra_cycles=cycles["tma latency"] / TRIPS - levels["L2"]["cycles"],
        tma_rows=BOX_ROWS * (COUNT - TRIPS) / (cycles["tma rows"] - cycles["tma latency"]),
        sm_load_bytes=16 * 1024 * COUNT / cycles["sm loads"],
        l2_load_bytes_per_second=SMS * TRIPS * 4 * FEED_BYTES / seconds["tile loads"],
        l2_store_bytes_per_second=32 * SMS * 1024 * TRIPS / seconds["stores"],
        l2_loads_per_second=SMS * 1024 * TRIPS / seconds["scattered loads"],
        l2_stores_per_second=SMS * 1024 * TRIPS / seconds["scattered stores"],
        dram_bytes_per_second=1e9 * levels["DRAM"]["GB/s"],
        atomic_cycles=hertz * seconds["atomics"] / (SMS * 128 * 4 * UNROLL),
    )


def main() -> None:
    """Measure, show what changes, and write the file."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--listing", action="store_true", help="only compile; this needs no GPU")
    if parser.parse_args().listing:
        for name, microbenchmark in MICROBENCHMARKS.items():
            print(f"{name:15}", dict(microbenchmark.opcodes().most_common()), flush=True)
        return
    gpu = resolve_backend("gpu")
    if (gpu.sm, gpu.sm_count) != (90, SMS) or "H100" not in gpu.name:
        raise SystemExit(f"the constants are those of an H100 with {SMS} SMs, not of the {gpu}")
    readings = take_readings(gpu)
    for name, (cycles, seconds) in readings.items():
        print(f"{name:28} {cycles:10.0f} cycles {1e6 * seconds:10.2f} µs")
    before, after = constants.load(), constants_from(readings, lesson_02._measure(gpu))
    source = f"scripts/measure_constants.py, on {datetime.date.today()}"
    entries = {}
    for name, value in vars(after).items():
        print(f"{name:28} {getattr(before, name):10.4g} -> {value:.4g}")
        entries[name] = {"value": float(f"{value:.4g}"), "status": "measured", "source": source}
    if min(vars(after).values()) <= 0:
        raise SystemExit("a constant is not positive, so the file is left as it was")
    with replacing(constants.FILE) as draft:
        stored = {"format": constants.FORMAT, "gpu": gpu.name, "constants": entries}
        draft.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
