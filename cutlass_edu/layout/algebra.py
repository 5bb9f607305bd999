"""The algebra of layouts.

Two operations do the work: `composition` picks elements out of a layout, and `complement` finds
what a layout leaves out. Dividing, multiplying and inverting are a line or two on top of them.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias, overload

from cutlass_edu.layout.layout import Layout
from cutlass_edu.layout.swizzle import Swizzle, SwizzledLayout

Mode: TypeAlias = tuple[int, int]  # (extent, stride)
Tiler: TypeAlias = "Layout | tuple[Tiler, ...]"


def concatenate(*layouts: Layout) -> Layout:
    """Make each of the layouts one mode of a new layout (CuTe's ``make_layout(a, b)``).

    >>> print(concatenate(Layout(4, 2), Layout((2, 3), (1, 8))))
    (4,(2,3)):(2,(1,8))
    """
    _require_layouts(*layouts)
    return Layout(tuple(mode.shape for mode in layouts), tuple(mode.stride for mode in layouts))


def coalesce(layout: Layout) -> Layout:
    """Give the same function of an index, with as few modes as possible.

    >>> print(coalesce(Layout((2, (1, 6)), (1, (6, 2)))))
    12:1
    """
    _require_layouts(layout)
    merged: list[Mode] = []
    for extent, stride in layout.flat_modes:
        if extent == 1:
            continue
        if merged and stride == merged[-1][0] * merged[-1][1]:  # it carries on where that ends
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        else:
            merged.append((extent, stride))
    return _from_modes(merged)


@overload
def composition(a: Layout, b: Tiler) -> Layout: ...
@overload
def composition(a: Swizzle | SwizzledLayout, b: Tiler) -> SwizzledLayout: ...
def composition(a: Layout | Swizzle | SwizzledLayout, b: Tiler) -> Layout | SwizzledLayout:
    """Give the layout ``i -> a(b(i))``: the elements of `a` that `b` selects, shaped like `b`.

    Args:
        a: A layout, a swizzle, or a swizzled layout.
        b: A layout, or a tuple of layouts to apply to the leading modes of `a`, one each.

    Raises:
        ValueError: If `b` cuts the modes of `a` unevenly.

    >>> print(composition(Layout((6, 2), (8, 2)), Layout((4, 3), (3, 1))))
    ((2,2),3):((24,2),8)
    """
    if isinstance(a, SwizzledLayout):
        return SwizzledLayout(a.swizzle, composition(a.layout, b))
    if isinstance(a, Swizzle):
        return SwizzledLayout(a, b)  # type: ignore[arg-type]  # it refuses a tuple itself
    if isinstance(b, tuple):
        return _by_mode(composition, a, b)
    _require_layouts(a, b)
    _require_forward(b)
    flat = coalesce(a)
    result = _compose(flat, b)
    _require_no_carry(flat, b)
    return result


def _compose(a: Layout, b: Layout) -> Layout:
    """Compose a coalesced layout with each innermost mode of `b`, keeping the nesting of `b`."""
    if isinstance(b.shape, tuple):
        return concatenate(*(_compose(a, mode) for mode in b.modes))
    ((count, step),) = b.flat_modes  # take `count` elements of a, `step` apart
    if step == 0:
        return b
    *leading, (_, last_stride) = a.flat_modes
    taken: list[Mode] = []
    for extent, stride in leading:
        take = min(max(extent // step, 1), count)
        if count > 1 and ((extent % step and step % extent) or count % take):
            raise ValueError(
                f"cannot compose {a} with {b}: {count} steps of {step} "
                f"do not divide a mode of extent {extent} evenly"
            )
        if take > 1:
            taken.append((take, step * stride))
        count, step = count // take, _ceil_div(step, extent)
    if count > 1 or not taken:  # the last mode has no end, and takes whatever is left
        taken.append((count, step * last_stride))
    return _from_modes(taken)


def _require_no_carry(a: Layout, b: Layout) -> None:
    """Composing mode by mode is right only if b's modes, added up, stay within each mode of a."""
    farthest = [(extent - 1) * stride for extent, stride in b.flat_modes]
    for extent, _ in a.flat_modes[:-1]:
        if sum(index % extent for index in farthest) >= extent:
            raise ValueError(
                f"cannot compose {a} with {b}: the modes of the second together "
                f"overrun a mode of extent {extent}"
            )
        farthest = [index // extent for index in farthest]


def complement(layout: Layout, cotarget: int = 1) -> Layout:
    """Give the offsets at which copies of `layout` fill its gaps, and reach at least `cotarget`.

    Raises:
        ValueError: If the layout's modes overlap, or leave gaps that copies of it cannot fill.

    >>> print(complement(Layout(4, 2), 24))  # {0, 2, 4, 6}, placed at 0, 1, 8, 9, 16 and 17
    (2,3):(1,8)
    """
    _require_layouts(layout)
    _require_forward(layout)
    if cotarget < 1:
        raise ValueError(f"cotarget must be positive, not {cotarget}")
    gaps: list[Mode] = []
    filled = 1  # every offset below this one is covered
    for extent, stride in sorted(layout.flat_modes, key=lambda mode: mode[1]):
        if extent == 1 or stride == 0:
            continue
        if stride % filled:
            raise ValueError(
                f"{layout} has no complement: stride {stride} is not a multiple of {filled}, "
                "the span of the modes with smaller strides"
            )
        gaps.append((stride // filled, filled))
        filled = extent * stride
    gaps.append((_ceil_div(cotarget, filled), filled))
    return coalesce(_from_modes(gaps))


def logical_divide(layout: Layout, tiler: Tiler) -> Layout:
    """Split a layout into two modes: (place in the tile, which tile).

    A tuple of tilers splits each leading mode in that way. The count of tiles is rounded up.

    >>> print(logical_divide(Layout(24), Layout(4)))
    (4,6):(1,4)
    """
    if isinstance(tiler, tuple):
        return _by_mode(logical_divide, layout, tiler)
    _require_layouts(layout)
    return composition(layout, concatenate(tiler, complement(tiler, layout.size)))


def zipped_divide(layout: Layout, tiler: Tiler) -> Layout:
    """Divide, then gather the modes as ((tile rows, tile columns), (which row, which column)).

    >>> print(zipped_divide(Layout((8, 6)), (Layout(4), Layout(2))))
    ((4,2),(2,3)):((1,8),(4,16))
    """
    if not isinstance(tiler, tuple):
        return logical_divide(layout, tiler)
    modes = _by_mode(zipped_divide, layout, tiler).modes
    divided, untouched = modes[: len(tiler)], modes[len(tiler) :]
    tile = concatenate(*(mode.modes[0] for mode in divided))
    rest = concatenate(*(mode.modes[1] for mode in divided), *untouched)
    return concatenate(tile, rest)


def logical_product(layout: Layout, tiler: Tiler) -> Layout:
    """Repeat a layout in the pattern of `tiler`, giving (place in the copy, which copy).

    >>> print(logical_product(Layout((2, 2), (4, 1)), Layout(6)))
    ((2,2),(2,3)):((4,1),(2,8))
    """
    if isinstance(tiler, tuple):
        return _by_mode(logical_product, layout, tiler)
    _require_layouts(layout, tiler)
    free_places = complement(layout, layout.size * tiler.cosize)
    return concatenate(layout, composition(free_places, tiler))


def right_inverse(layout: Layout) -> Layout:
    """Give `r` with ``layout(r(offset)) == offset``, for offsets 0, 1, 2... up to the first gap.

    >>> print(right_inverse(Layout((4, 2), (2, 1))))
    (2,4):(4,1)
    """
    _require_layouts(layout)
    # A step along a mode moves the offset by its stride, and the index by its compact stride.
    modes = zip(layout.flat_modes, Layout(layout.shape).flat_modes, strict=True)
    inverse: list[Mode] = []
    reached = 1
    for stride, extent, index_stride in sorted((d, n, step) for (n, d), (_, step) in modes):
        if stride == reached:
            inverse.append((extent, index_stride))
            reached *= extent
    return coalesce(_from_modes(inverse))


def left_inverse(layout: Layout) -> Layout:
    """Give `l` with ``l(layout(index)) == index``: which element lives at an offset.

    Raises:
        ValueError: If two indexes share an offset, or the layout has no `complement`.

    >>> print(left_inverse(Layout((4, 3), (3, 1))))
    (3,4):(4,1)
    """
    gaps = complement(layout)
    if any(stride == 0 and extent > 1 for extent, stride in layout.flat_modes):
        raise ValueError(f"{layout} has no left inverse: a stride of 0 repeats offsets")
    return right_inverse(concatenate(layout, gaps))


def _by_mode(
    operation: Callable[[Layout, Tiler], Layout], layout: Layout, tiler: tuple[Tiler, ...]
) -> Layout:
    """Apply each tiler to one leading mode, and keep any further modes as they are."""
    _require_layouts(layout)
    if not 0 < len(tiler) <= len(layout.modes):
        raise ValueError(f"{layout} has {len(layout.modes)} modes, but the tiler has {len(tiler)}")
    return concatenate(*map(operation, layout.modes, tiler), *layout.modes[len(tiler) :])


def _from_modes(modes: Iterable[Mode]) -> Layout:
    extents, strides = zip(*(modes or [(1, 0)]), strict=True)
    return Layout(extents, strides) if len(extents) > 1 else Layout(extents[0], strides[0])


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _require_layouts(*values: object) -> None:
    for value in values:
        if not isinstance(value, Layout):
            raise TypeError(f"expected a Layout, got {value!r}")


def _require_forward(layout: Layout) -> None:
    if any(stride < 0 for _, stride in layout.flat_modes):
        raise ValueError(f"{layout} has a negative stride, so its offsets are not indexes")
