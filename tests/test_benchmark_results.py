import headline
import pytest
import record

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


def test_a_commands_output_replaces_its_tables_and_nothing_else(tmp_path, monkeypatch):
    output = "a warning\n\n_a new card_\n\n| x |\n| --- |\n| 7 |\n\n| y |\n| --- |\n| 8 | \\9 |\n"
    after = record.with_output(BEFORE, "python benchmarks/a.py", output)
    expected = BEFORE.replace("an old", "a new").replace("| 1 |", "| 7 |")
    assert after == expected.replace("| y |\n| --- |\n", "| y |\n| --- |\n| 8 | \\9 |\n")
    (tmp_path / "page.md").write_text(after)
    monkeypatch.setattr(record, "RESULTS", tmp_path)
    assert (record.tables_of("a.py"), record.machine_of("a.py")) == ([[["7"]], [["8", "\\9"]]], "a new card")


def test_too_few_tables():
    with pytest.raises(ValueError, match="printed 1 tables, but the page has 2"):
        record.with_output(BEFORE, "python benchmarks/a.py", "| x |\n| --- |\n")


@pytest.mark.parametrize("page", record.pages(), ids=lambda page: page.name)
def test_every_table_is_under_a_command(page):
    text = page.read_text("utf-8")
    parts = list(record._PART.finditer(text))
    assert all(record.TABLE.search(part[3]) and record.script_of(part[1]).is_file() for part in parts)
    assert not record.TABLE.search(text[: parts[0].start()])


def test_the_headline_tables_are_those_of_the_results():
    for name, text in headline.pages().items():
        assert "| ViT-base, batch 32 | H" in text
        assert (record.ROOT / name).read_text("utf-8") == text, "run benchmarks/headline.py"


def test_no_win_under_three_percent_is_marked():
    assert headline.milliseconds((1.02, 1.0)) == ["1.02", "1.00"]
    assert headline.milliseconds((1.04, 1.0)) == ["1.04", "**1.00**"]
    assert headline.milliseconds((1.0, 1.04)) == ["**1.00**", "1.04"]
