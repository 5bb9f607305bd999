"""The ladder's page shows the recorded figures."""

import runpy
from pathlib import Path


def test_the_page_is_up_to_date():
    """If not: python scripts/ladder_page.py."""
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "ladder_page.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert "| naive | `naive` |" in page
    assert script["refreshed"](page) == page
