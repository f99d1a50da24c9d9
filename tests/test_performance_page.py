import page
import pytest

BEFORE = """# Page

`python benchmarks/a.py`, on an old card:

| x |
| --- |
| 1 |

Words that stay.

| y |
| --- |

`python benchmarks/b.py`, in seconds:

| z |
| --- |
| 3 |
"""


def test_a_commands_output_replaces_its_tables_and_nothing_else():
    output = "a warning\n\n_a new card_\n\n| x |\n| --- |\n| 7 |\n\n| y |\n| --- |\n| 8 | \\9 |\n"
    after = page.with_output(BEFORE, "python benchmarks/a.py", output)
    expected = BEFORE.replace("an old", "a new").replace("| 1 |", "| 7 |")
    assert after == expected.replace("| y |\n| --- |\n", "| y |\n| --- |\n| 8 | \\9 |\n")
    assert page.tables_of(after, "a.py") == [[["7"]], [["8", "\\9"]]]


def test_too_few_tables():
    with pytest.raises(ValueError, match="printed 1 tables, but the page has 2"):
        page.with_output(BEFORE, "python benchmarks/a.py", "| x |\n| --- |\n")


def test_every_table_on_the_page_is_under_a_command():
    text = page.PAGE.read_text("utf-8")
    parts = list(page._PART.finditer(text))
    assert all(page.TABLE.search(part[3]) and (page.ROOT / part[1].split()[-1]).is_file() for part in parts)
    assert not page.TABLE.search(text[: parts[0].start()])
