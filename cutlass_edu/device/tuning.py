"""Measured choices of kernel, which take the place of the cost model's.

``cutlass-edu profile --tune`` stores them, in one JSON file for each model of GPU. The files are in
the folder that ``CUTLASS_EDU_TUNING`` names, or else the user's data folder; "off" ignores them.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cutlass_edu.dtypes import ElementType
from cutlass_edu.kernel import GemmConfig, Problem
from cutlass_edu.kernel.assembly import build_launches, can_read
from cutlass_edu.kernel.remembered import forget_plans
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.backend import Backend

FORMAT = 1
VARIABLE, OFF = "CUTLASS_EDU_TUNING", "off"


class TuningWarning(UserWarning):
    """A tuning file, or one entry of it, cannot be used. The cost model chooses instead."""


class _DamagedError(ValueError):
    pass


def file_for(backend: Backend) -> Path | None:
    """Where a GPU's winners are kept; None if tuning is off."""
    folder = os.environ.get(VARIABLE)
    return None if folder == OFF else _file_in(folder, os.environ.get("XDG_DATA_HOME"), backend)


@functools.lru_cache(maxsize=16)
def _file_in(folder: Any, data_home: str | None, backend: Backend) -> Path:
    if not folder:  # Then platformdirs reads `data_home` for itself.
        from platformdirs import user_data_path

        folder = user_data_path("cutlass-edu") / "tuning"
    name = re.sub(r"\W+", "-", backend.name.lower())
    return Path(folder, f"{name}-{backend.sm_count}sms-sm{backend.sm}.json").expanduser()


def key_of(problem: Problem) -> str:
    """All that decides which kernel is fastest, as text."""
    a, b = f"{problem.a_type}:{_order(problem.a)}", f"{problem.b_type}:{_order(problem.b, True)}"
    tree = f"{len(problem.bs)}-to-{len(problem.results)}:{problem.output_bytes}"
    flags = {
        "promoted": problem.promote,
        "block-scaled": problem.block_scales,
        "heavy": problem.fusion.is_heavy,
        "fused": not problem.fusion.is_bare,
        tree: not problem.is_simple,
    }
    words = [
        "x".join(map(str, problem.shape)),
        a,
        b,
        f"{problem.fusion.output}:{_order(problem.d)}",
    ]
    return " ".join(words + [flag for flag, is_set in flags.items() if is_set])


def _order(view: View, is_transposed: bool = False) -> str:
    along, across = ("column", "row") if is_transposed else ("row", "column")
    if view.has_aligned_rows(16):
        return along
    return across if view.T.has_aligned_rows(16) else "unaligned"


def lookup(problems: Sequence[Problem], backend: Backend) -> tuple[GemmConfig, str] | None:
    """The configuration that was measured to be fastest, and a sentence saying so; or None."""
    path = file_for(backend)
    if path is None or len(problems) > 1:
        return None
    try:
        status = path.stat()
    except OSError:
        return None
    problem, key = problems[0], key_of(problems[0])
    entry = _winners(path, (status.st_ino, status.st_mtime_ns, status.st_size)).get(key)
    if entry is None:
        return None
    try:
        config = GemmConfig(**entry["config"])
        _rehearse(config, problem, backend)
    except (KeyError, TypeError, ValueError) as error:
        message = f"{path}: the entry {key!r} is ignored ({error!r}); tune that shape again"
        warnings.warn(message, TuningWarning, stacklevel=1)
        return None
    return config, f"it was measured to be fastest, says {path}"


def _rehearse(config: GemmConfig, problem: Problem, backend: Backend) -> None:
    """Raise ValueError if it cannot run, as when another version stored it. Nothing is compiled."""

    def as_repacked(view: View, element: ElementType) -> View:
        *lines, k = view.shape
        packed = View.placeholder((*lines, k + -k % 16), view.dtype)[..., :k]
        return view if can_read(config, view, element) else packed

    bs = [as_repacked(b, problem.b_type) for b in problem.bs]
    repacked = problem.with_operands(as_repacked(problem.a, problem.a_type), *bs)
    build_launches(
        config, [repacked], replace(backend, device=None),
        lambda nbytes, zeroed=False: View.placeholder((nbytes,), "uint8"),
    )  # fmt: skip


@functools.lru_cache(maxsize=8)
def _winners(path: Path, version: object) -> dict[str, Any]:
    try:
        return _read(path)["winners"]
    except (OSError, ValueError) as error:
        warnings.warn(f"{error}. The cost model chooses instead", TuningWarning, stacklevel=1)
        return {}


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        found = int(stored["format"])
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise _DamagedError(f"{path} is damaged ({error})") from None
    if found > FORMAT:
        raise ValueError(
            f"{path} is in format {found}, and this version reads {FORMAT}; upgrade cutlass-edu, "
            f"or set {VARIABLE} to another folder"
        )
    if found != FORMAT or not isinstance(stored.get("winners"), dict):
        raise _DamagedError(f"{path} is damaged (it has no winners in a known format)")
    return stored


def writable_file(backend: Backend) -> Path:
    """The file that `store` will write, or an error now if it could not."""
    path = file_for(backend)
    if path is None:
        raise ValueError(f"{VARIABLE} is {OFF!r}, so there is nowhere to store what is tuned")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write in {path.parent}; set {VARIABLE} to another folder")
    with contextlib.suppress(FileNotFoundError, _DamagedError):
        _read(path)
    return path


def store(problem: Problem, backend: Backend, config: GemmConfig, **notes: Any) -> Path:
    """Make a configuration the choice for problems like this one, and keep some notes with it.

    Processes may store at once. A damaged file is set aside, and a newer one is left alone.
    """
    from filelock import FileLock

    path = writable_file(backend)
    with FileLock(path.with_suffix(".lock")):
        stored: dict[str, Any] = {"format": FORMAT, "gpu": backend.name, "winners": {}}
        try:
            stored = _read(path)
        except FileNotFoundError:
            pass
        except _DamagedError as error:
            names = (path.with_suffix(f".damaged-{number}") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            warnings.warn(f"{error}. It is now {kept.name}", TuningWarning, stacklevel=2)
        stored["winners"][key_of(problem)] = {"config": asdict(config), **notes}
        draft = path.with_suffix(".draft")
        with draft.open("w", encoding="utf-8") as file:
            json.dump(stored, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)  # Readers take no lock, and see the old file or the new.
    forget_plans()
    return path


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """Let the cost model choose, in this process and any that it starts."""
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = OFF
    forget_plans()
    try:
        yield
    finally:
        del os.environ[VARIABLE]
        os.environ.update({} if before is None else {VARIABLE: before})
        forget_plans()
