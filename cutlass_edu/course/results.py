"""What a lesson measures. Every result says whether it is live or recorded, and from which GPU."""

import math
from dataclasses import dataclass
from typing import Any

from cutlass_edu.timing.racing import figures
from cutlass_edu.timing.yardstick import CUBLAS
from cutlass_edu.viz.charts import bars, curves
from cutlass_edu.viz.style import Picture


@dataclass(frozen=True)
class Measurement:
    """Any value that took a GPU to find.

    Attributes:
        value: Numbers and strings, in lists and dictionaries.
        origin: Where it came from. Show this with it.
    """

    value: Any
    origin: str


@dataclass(frozen=True, repr=False)
class Speeds:
    """The outcome of a race. It prints as a table, and ``speeds[name]`` is a rate.

    Attributes:
        title: What was raced.
        seconds: The time of one call, by contender. NaN if it is not known.
        work: What one call does, in `unit` times seconds; None if only the time matters.
        unit: The unit of a rate, such as "TFLOP/s".
        origin: Where the times came from.
    """

    title: str
    seconds: dict[str, float]
    work: float | None
    unit: str
    origin: str

    def __getitem__(self, name: str) -> float:
        seconds = self.seconds.get(name, math.nan) if name == CUBLAS else self.seconds[name]
        return 1e6 * seconds if self.work is None else self.work / seconds

    def speedup(self, name: str, over: str = CUBLAS) -> float:
        """How many times as fast one contender is as another."""
        return self.seconds.get(over, math.nan) / self.seconds[name]

    def chart(self) -> Picture:
        """The table as bars."""
        return bars({name: self[name] for name in self.seconds}, self.unit, self.title, self.origin)

    def __repr__(self) -> str:
        width = max(map(len, self.seconds))
        lines = [self.title]
        for name, seconds in self.seconds.items():
            line = f"  {name:{width}} {figures(1e6 * seconds):>9} µs"
            if self.work is not None:
                line += f" {figures(self[name]):>8} {self.unit}"
            if CUBLAS in self.seconds and name != CUBLAS:
                line += f" {self.speedup(name):>7.1%} of {CUBLAS}"
            lines.append(line)
        return "\n".join([*lines, self.origin])


@dataclass(frozen=True, repr=False)
class Sweep:
    """The same race at several shapes. It prints as a table; ``sweep[label]`` is one race.

    Attributes:
        title: What was raced.
        races: Each shape's `Speeds`, by its label.
        over: What the labels are, such as "M".
    """

    title: str
    races: dict[Any, Speeds]
    over: str

    def __getitem__(self, label: Any) -> Speeds:
        return self.races[label]

    @property
    def series(self) -> dict[str, list[float]]:
        """Each contender's TFLOP/s, shape by shape."""
        return {name: [race[name] for race in self.races.values()] for name in self._first.seconds}

    @property
    def origin(self) -> str:
        """Where the times came from."""
        return self._first.origin

    @property
    def _first(self) -> Speeds:
        return next(iter(self.races.values()))

    def chart(self, *, log_y: bool = False) -> Picture:
        """The table as a line for each contender."""
        labels, unit = list(self.races), self._first.unit
        return curves(labels, self.series, self.over, unit, self.title, self.origin, log_y=log_y)

    def __repr__(self) -> str:
        columns = [[self.over, *map(str, self.races)]]
        columns += [[name, *map(figures, rates)] for name, rates in self.series.items()]
        padded = [[text.rjust(2 + max(map(len, column))) for text in column] for column in columns]
        rows = ["".join(row) for row in zip(*padded, strict=True)]
        return "\n".join([f"{self.title}, in {self._first.unit}", *rows, self.origin])
