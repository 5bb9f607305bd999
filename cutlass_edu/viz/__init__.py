"""The course's figures, drawn from real layouts, traces and measurements.

This package holds the shared style and the charts. The figures of each topic are in a module of
their own, such as `cutlass_edu.viz.roofline`. A figure that ends a notebook's cell is shown.
"""

from cutlass_edu.viz.charts import bars, curves, ladder_chart
from cutlass_edu.viz.interactive import Canvas, Interactive
from cutlass_edu.viz.style import Picture, drawing

__all__ = ["Canvas", "Interactive", "Picture", "bars", "curves", "drawing", "ladder_chart"]
