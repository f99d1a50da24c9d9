"""The table in docs/genai.md comes from the tests' `listed` marks. `UPDATE_DOCS=1` writes it again."""

import os
import re
from pathlib import Path

import test_exports
import test_language

PAGE = Path(__file__).parents[2] / "docs" / "genai.md"


def test_the_docs_list_what_the_tests_show():
    tests = [*vars(test_language).values(), *vars(test_exports).values()]
    marks = [mark.args for test in tests for mark in getattr(test, "pytestmark", ()) if mark.name == "listed"]
    rows = sorted(((*row, "on our kernels")[:3] for row in marks), key=lambda row: ("stock" in row[2], row[0]))
    table = "".join(f"| {' | '.join(row)} |\n" for row in [("pipeline", "with", "runs"), ("---",) * 3, *rows])
    page = re.sub(
        r"(?s)(<!-- tests/genai -->\n).*(<!-- end -->)", lambda x: x[1] + table + x[2], PAGE.read_text("utf-8")
    )
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(page, "utf-8")
    assert table in PAGE.read_text("utf-8")
