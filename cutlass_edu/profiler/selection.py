"""Which kernels the filters ask for, or else why there are none.

CUTLASS filters a library that was compiled beforehand. Ours is compiled on demand, so a tile,
cluster or pipeline that the catalogue lacks is built if it can be.
"""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from cutlass_edu.device.choose import workload
from cutlass_edu.kernel import GemmConfig
from cutlass_edu.kernel.candidates import candidate_table, candidates
from cutlass_edu.kernel.family import FAMILIES
from cutlass_edu.kernel.fitted_cost import fastest_first
from cutlass_edu.kernel.fitted_tiles import unclipped_if_whole
from cutlass_edu.kernel.schedulers import SCHEDULES
from cutlass_edu.profiler.compiling import offline
from cutlass_edu.profiler.request import GEOMETRY, KERNEL_CHOICES, Request
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.timing.case import Case

MOST_TUNED = 48

_NAME = re.compile(
    rf"(?P<family>{'|'.join(FAMILIES)})_(?P<tile>\d+x\d+x\d+)(_(?P<warps>\d+x\d+)warp)?"
    r"(_(?P<stages>\d+)stage)?(_(?P<cluster>\d+x\d+)cluster)?(_(?P<pingpong>pingpong))?"
    rf"_(?P<schedule>{'|'.join(SCHEDULES)})(_(?P<split_k>\d+)slice)?(_(?P<band>\d+)band)?"
    r"(_(?P<transposed>transposed))?(_(?P<clipped>clipped))?(_(?P<chunk>\d+)chunk)?"
    r"(_(?P<tma_scales>tmascales))?"
)


def op_class(config: GemmConfig) -> str:
    """CUTLASS's word for the unit that multiplies."""
    return "simt" if config.family == "simt" else "tensorop"


def config_named(name: str) -> GemmConfig | None:
    """The configuration that prints as this name; None if it is not a whole name.

    >>> config_named("hopper_64x64x64_3stage_stream_k").stages
    3
    """
    if not (match := _NAME.fullmatch(name)):
        return None
    given: dict = {field: text for field, text in match.groupdict().items() if text}
    for field, text in given.items():
        if text[0].isdigit():
            given[field] = tuple(map(int, text.split("x"))) if "x" in text else int(text)
    for flag in "pingpong", "transposed", "clipped", "tma_scales":
        given[flag] = flag in given
    return GemmConfig(**given)


def why_not(case: Case, config: GemmConfig, backend: Backend) -> str | None:
    """Why a kernel cannot run a case; None if it can."""
    try:
        case.plan(config=config, backend=offline(backend))
    except ValueError as error:
        return str(error)
    return None


def select(request: Request, case: Case, backend: Backend) -> tuple[list[GemmConfig], list[str]]:
    """The kernels to run on a case, and a reason for each combination of filters that has none."""
    found, reasons = [], []
    choices = {name: values for name in KERNEL_CHOICES if (values := getattr(request, name))}
    for values in itertools.product(*choices.values()):
        wanted = dict(zip(choices, values, strict=True))
        try:
            found += _runnable(_matching(request, wanted, case, backend), case, backend)
        except ValueError as error:
            flags = " ".join(f"--{name}={value}" for name, value in wanted.items())
            reasons.append(f"{flags}: {error}" if flags else str(error))
    return list(dict.fromkeys(found)), reasons


def has_filters(request: Request) -> bool:
    """Whether any flag narrows the catalogue, as against adjusting the kernel that is chosen."""
    names = ("kernels", "ignore_kernels", "op_class", *GEOMETRY)
    return any(getattr(request, name) for name in names)


def _runnable(configs: list[GemmConfig], case: Case, backend: Backend) -> list[GemmConfig]:
    reasons = {config: why_not(case, config, backend) for config in configs}
    if all(reasons.values()):
        raise ValueError(reasons[configs[0]])
    return [config for config, reason in reasons.items() if reason is None]


def _matching(request: Request, wanted: dict, case: Case, backend: Backend) -> list[GemmConfig]:
    """At least one kernel for one value of each filter, or a ValueError that says why not."""
    plan = case.plan(backend=offline(backend), split_k=wanted.get("split_k_slices"))
    assert plan.config is not None
    if has_filters(request) or request.mode == "enumerate":
        configs = list(dict.fromkeys(_catalogue(plan.problems, backend)))
        configs += filter(None, map(config_named, request.kernels))
    elif request.tune:
        configs = [plan.config, *_likeliest(plan.problems, backend)]
    else:
        configs = [plan.config]
    if request.op_class:
        configs = [config for config in configs if op_class(config) in request.op_class]
        if not configs:
            raise ValueError(
                f"--op_class=tensorop: the {backend} has no tensor core for {case.a.element}"
                + "; try --A=tf32" * (case.a.element.name == "f32" and backend.sm >= 80)
            )
    adjusted = {config: _adjusted(config, wanted) for config in _with_geometry(configs, wanted)}
    configs = list(adjusted.values())
    named = [
        config
        for listed, config in adjusted.items()
        if _is_named(config, request.kernels or ["*"]) or str(listed) in request.kernels
    ]
    kept = [config for config in named if not _is_named(config, request.ignore_kernels)]
    if not named:
        raise ValueError(
            f"--kernels={','.join(request.kernels)} is in none of the {len(configs)} names for "
            f"{case.a.element} on the {backend}, such as {configs[0]}; --mode=enumerate lists them"
        )
    if not kept:
        raise ValueError(f"--ignore-kernels leaves out all {len(named)} that were chosen")
    return kept


def _likeliest(problems: tuple, backend: Backend) -> list[GemmConfig]:
    """What `gemm` chooses among. Each must be compiled, so a long list is cut to its best."""
    table = candidate_table(problems, backend)
    if not table.is_fitted:
        return candidates(problems, backend)
    ranked = fastest_first(table, workload(problems))[:MOST_TUNED]
    return [unclipped_if_whole(config, problems[0]) for config in ranked]


def _catalogue(problems: tuple, backend: Backend) -> Iterator[GemmConfig]:
    """What `gemm` chooses among, then the older families; each tile with stream-K too."""
    chosen_among, problem = candidates(problems, backend), problems[0]
    older = [
        config
        for name, family in FAMILIES.items()
        if name != chosen_among[0].family
        and family.supports(problem.a_type, problem.b_type, backend)
        for config in family.candidates(problem, backend)
    ]
    for config in chosen_among + older:
        yield config
        if not config.pingpong:
            yield replace(config, schedule="stream_k", split_k=1)


def _with_geometry(configs: list[GemmConfig], wanted: dict) -> list[GemmConfig]:
    """Those with this tile and cluster; if there are none, each family's nearest, reshaped."""

    def extents(config: GemmConfig) -> dict[str, int]:
        return dict(zip(GEOMETRY, (*config.tile, *config.cluster), strict=True))

    def distance(config: GemmConfig) -> float:
        return sum(abs(wanted.get(x, own) - own) / own for x, own in extents(config).items())

    if exact := [config for config in configs if distance(config) == 0]:
        return exact
    reshaped = []
    for family in dict.fromkeys(config.family for config in configs):
        nearest = min((config for config in configs if config.family == family), key=distance)
        m, n, k, down, across = (wanted.get(x, own) for x, own in extents(nearest).items())
        if FAMILIES[family].has_clusters or down * across == 1:
            reshaped.append(replace(nearest, tile=(m, n, k), cluster=(down, across), stages=None))
    if not reshaped:
        raise ValueError(f"only the hopper family has clusters, and these are {configs[0].family}")
    return reshaped


def _adjusted(config: GemmConfig, wanted: dict) -> GemmConfig:
    config = replace(config, stages=wanted.get("stages", config.stages))
    slices = wanted.get("split_k_slices")
    if slices == 1 and config.split_k > 1:
        return replace(config, schedule=FAMILIES[config.family].schedule, split_k=1)
    if slices and slices > 1:
        schedule = f"split_k_{wanted.get('split_k_mode', 'serial')}"
        return replace(config, schedule=schedule, split_k=slices, pingpong=False)
    return config


def _is_named(config: GemmConfig, patterns: Iterable[str]) -> bool:
    """A whole name means that kernel alone; anything else may be found anywhere in a name."""
    name = str(config)
    return any(
        name == x if _NAME.fullmatch(x) else fnmatch.fnmatchcase(name, f"*{x.lower()}*")
        for x in patterns
    )
