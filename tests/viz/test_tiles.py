"""The figures of tiles, layouts and banks say what the layouts do, and refuse what they cannot."""

import pytest

from cutlass_edu.layout import Layout, Swizzle, composition
from cutlass_edu.viz.banks import bank_heat_map
from cutlass_edu.viz.layouts import layout_explorer
from cutlass_edu.viz.ownership import partition_picture


def test_the_explorer_works_out_a_nested_offset():
    page = layout_explorer({"strips": Layout((4, (4, 2)), (4, (1, 16)))})._repr_html_()
    assert "Column 6 splits into (2, 1). (3, 6) is at 3 × 4 + 2 × 1 + 1 × 16 = 30." in page
    assert "Offset 30 holds (3, 6)." in page


@pytest.mark.parametrize("layout", [Layout(8), Layout((2, 2), (1, -2)), Layout((2, 2), (1, 5000))])
def test_the_explorer_refuses_what_it_cannot_draw(layout):
    with pytest.raises(ValueError, match="cannot draw"):
        layout_explorer({"mine": layout})


def test_a_partition_is_labelled_by_its_first_mode():
    assert "0 0 1 1" in partition_picture((2, 4), {"halves": Layout((2, 4), (4, 1))}).alt
    with pytest.raises(ValueError, match="does not share out"):
        partition_picture((2, 4), {"overlapping": Layout((2, 4), (1, 1))})


def test_each_bit_of_a_swizzle_halves_the_heat():
    tile = Layout((8, 32), (32, 1))
    swizzled = {f"{bits} bits": composition(Swizzle(bits, 2, 3), tile) for bits in range(4)}
    assert "0 bits: 8; 1 bits: 4; 2 bits: 2; 3 bits: 1" in bank_heat_map(swizzled).alt
    with pytest.raises(ValueError, match="misaligns"):
        bank_heat_map({"rows of 33": Layout((8, 32), (33, 1))})
