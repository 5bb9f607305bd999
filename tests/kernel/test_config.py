"""A configuration checks itself."""

import dataclasses

import pytest

from cutlass_edu import GemmConfig


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"family": "volta"}, ValueError, "family must be one of .* not 'volta'"),
        ({"schedule": "lazy"}, ValueError, "schedule must be one of .* not 'lazy'"),
        ({"tile": (128, 128)}, ValueError, r"tile must be 3 positive integers, not \(128, 128\)"),
        ({"tile": 128}, TypeError, "tile must be 3 positive integers, not 128"),
        ({"stages": 2.5}, TypeError, "stages must be a positive integer, not 2.5"),
        ({"split_k": 0}, ValueError, "split_k must be a positive integer, not 0"),
        ({"split_k": 2}, ValueError, "needs a split-K schedule, not data_parallel"),
        ({"cluster": (4, 4)}, ValueError, "more than 8 blocks"),
        ({"family": "simt", "cluster": (2, 1)}, ValueError, "for the hopper family, not simt"),
        ({"warps": (2, 2)}, ValueError, "warps follow from its tile"),
    ],
)
def test_a_bad_choice_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        GemmConfig(**{"family": "hopper", "tile": (128, 128, 64)} | changes)


def test_it_is_frozen_and_equal_however_it_was_written():
    config = GemmConfig("hopper", [128, 128, 64], cluster=[2, 1])
    assert {config} == {GemmConfig("hopper", (128, 128, 64), cluster=(2, 1))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.stages = 3
