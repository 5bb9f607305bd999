"""The algebra's defining laws, at every coordinate of generated layouts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cutlass_edu.layout import (
    Layout,
    Swizzle,
    coalesce,
    complement,
    composition,
    concatenate,
    left_inverse,
    logical_divide,
    logical_product,
    right_inverse,
    zipped_divide,
)


def offsets(layout):
    return layout(np.arange(layout.size)).tolist()


@st.composite
def layouts(draw):
    """Any modes at all: they may overlap, repeat or leave gaps."""
    modes = draw(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 12)), min_size=1, max_size=3))
    return Layout(*zip(*modes, strict=True))


@st.composite
def injective_layouts(draw, extents=(1, 2, 3, 4), gaps=(1, 2, 3)):
    modes, span = [], 1
    for extent in draw(st.lists(st.sampled_from(extents), min_size=1, max_size=3)):
        stride = span * draw(st.sampled_from(gaps))
        modes.append((extent, stride))
        span = extent * stride
    return Layout(*zip(*draw(st.permutations(modes)), strict=True))


powers_of_two = injective_layouts(extents=(1, 2, 4), gaps=(1, 2))


@given(layouts())
def test_coalesce_keeps_the_function(layout):
    assert offsets(coalesce(layout)) == offsets(layout)
    assert coalesce(coalesce(layout)) == coalesce(layout)


@given(layouts())
def test_cosize_is_one_past_the_last_offset(layout):
    assert layout.cosize == max(offsets(layout)) + 1


@given(powers_of_two, powers_of_two)
def test_powers_of_two_always_compose(a, b):
    assert offsets(composition(a, b)) == [coalesce(a)(index) for index in offsets(b)]


@pytest.mark.slow
@settings(max_examples=400)
@given(layouts(), layouts())
def test_composition_is_right_or_refused(a, b):
    try:
        result = composition(a, b)
    except ValueError as error:
        assert str(coalesce(a)) in str(error)
    else:
        assert offsets(result) == [coalesce(a)(index) for index in offsets(b)]


@given(injective_layouts(), st.integers(1, 100))
def test_a_layout_and_its_complement_cover_everything_once(layout, cotarget):
    both = concatenate(layout, complement(layout, cotarget))
    assert sorted(offsets(both)) == list(range(both.size))
    assert both.size >= cotarget


@given(powers_of_two)
def test_division_only_regroups(tiler):
    layout = Layout((32, 16), (20, 1))
    divided = logical_divide(layout, tiler)
    assert offsets(divided.modes[0]) == [layout(index) for index in offsets(tiler)]
    assert sorted(offsets(divided)) == sorted(offsets(layout))


def test_zipped_divide_finds_every_element_of_every_tile():
    batch = Layout((12, 10, 2), (10, 1, 500))
    tiles = zipped_divide(batch, (Layout(4), Layout(5)))
    i, j, row, column, matrix = np.indices((4, 5, 3, 2, 2))
    expected = batch(4 * row + i, 5 * column + j, matrix)
    np.testing.assert_array_equal(tiles((i, j), (row, column, matrix)), expected)


@given(powers_of_two, powers_of_two)
def test_a_product_is_disjoint_copies(block, pattern):
    product = logical_product(block, pattern)
    assert product.modes[0] == block
    assert len(set(offsets(product))) == block.size * pattern.size


@given(layouts())
def test_right_inverse(layout):
    inverse = right_inverse(layout)
    assert [layout(index) for index in offsets(inverse)] == list(range(inverse.size))


@given(injective_layouts())
def test_left_inverse(layout):
    assert list(map(left_inverse(layout), offsets(layout))) == list(range(layout.size))


@given(st.integers(0, 3), st.integers(0, 4), st.sampled_from([-4, -3, 3, 5]))
def test_a_swizzle_is_its_own_inverse(bits, base, shift):
    swizzle, everything = Swizzle(bits, base, shift), np.arange(4096)
    np.testing.assert_array_equal(swizzle(swizzle(everything)), everything)


def test_a_swizzled_layout_composes_further():
    swizzle, tile = Swizzle(3, 3, 3), Layout((8, 64), (64, 1))
    column = composition(composition(swizzle, tile), Layout(8))
    assert offsets(column) == [swizzle(tile(row, 0)) for row in range(8)]
    assert (column.shape, column.cosize) == (8, 7 * 64 + 7 * 8 + 1)


def test_coordinates_and_indexes_agree():
    layout = Layout((3, (2, 4)), (8, (1, 2)))
    assert layout(2, (1, 3)) == layout((2, 7)) == layout(23) == 23
    assert layout(24) == layout(0, (0, 4)) == 8  # past the size, the last mode runs on


def test_layouts_are_values():
    assert {Layout([2, np.int64(3)]): "found"}[Layout((2, 3), (1, 2))] == "found"
    with pytest.raises(AttributeError):
        Layout(4).shape = 5


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "positive", lambda: Layout((4, 0))),
        (ValueError, "nested like", lambda: Layout((4, 2), 1)),
        (TypeError, "2.5", lambda: Layout((4, 2.5))),
        (ValueError, "one entry per mode", lambda: Layout((4, 2))(1, 1, 1)),
        (ValueError, "overlap", lambda: Swizzle(3, 0, 2)),
        (ValueError, "evenly", lambda: composition(Layout((4, 6), (1, 5)), Layout(4, 3))),
        (ValueError, "evenly", lambda: composition(Layout((4, 6), (1, 5)), Layout(6))),
        (
            ValueError,
            "overrun",
            lambda: composition(Layout((4, 2), (1, 9)), Layout((3, 3), (1, 1))),
        ),
        (ValueError, "no complement", lambda: complement(Layout((2, 2), (1, 3)), 12)),
        (ValueError, "no left inverse", lambda: left_inverse(Layout((2, 2), (1, 0)))),
        (ValueError, "negative", lambda: complement(Layout(4, -1), 8)),
        (ValueError, "tiler has 2", lambda: logical_divide(Layout(8), (Layout(2), Layout(2)))),
        (TypeError, "expected a Layout", lambda: logical_divide(Layout(8), 2)),
    ],
)
def test_bad_input_is_explained(error, message, call):
    with pytest.raises(error, match=message):
        call()
