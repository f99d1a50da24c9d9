"""Runs the commands on the performance page, puts their tables in place of the page's, and draws its plots."""

from __future__ import annotations

import argparse
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
TABLE = re.compile(r"(?m)(?:^\|.*\n)+")
# A line that starts with a command and ends with a colon, and all up to the next such line.
_COMMAND = r"^`([^`\n]*benchmarks/[^`\n]*)`([^\n]*):\n"
_PART = re.compile(rf"(?ms){_COMMAND}(.*?)(?={_COMMAND}|\Z)")


def tables_of(page: str, script: str) -> list[list[list[str]]]:
    """The rows of cells under a script's command, without the headers."""
    (text,) = (part[3] for part in _PART.finditer(page) if part[1].endswith(f"/{script}"))
    tables = (table.splitlines()[2:] for table in TABLE.findall(text))
    return [[[cell.strip() for cell in row.split("|")[1:-1]] for row in rows] for rows in tables]


def with_output(page: str, command: str, output: str) -> str:
    """A line in italics names the machine."""
    (part,) = (part for part in _PART.finditer(page) if part[1] == command)
    tables, wanted = TABLE.findall(output), len(TABLE.findall(part[3]))
    if len(tables) != wanted:
        raise ValueError(f"it printed {len(tables)} tables, but the page has {wanted}")
    machine = re.search(r"(?m)^_(.*)_$", output)
    title, text = (
        f"`{command}`{f', on {machine[1]}' if machine else part[2]}:\n",
        TABLE.sub(lambda _: tables.pop(0), part[3]),
    )
    return page[: part.start()] + title + text + page[part.end() :]


def _run(command: str) -> str:
    words = [sys.executable if word == "python" else word for word in shlex.split(command)]
    return subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", help="only these, such as models.py")
    scripts, failed = parser.parse_args().scripts, []
    commands = [*(part[1] for part in _PART.finditer(PAGE.read_text("utf-8"))), "python benchmarks/plot.py"]
    for command in (own for own in commands if not scripts or own.rpartition("/")[2] in scripts):
        start = time.monotonic()
        try:
            if output := _run(command):
                print(output)
                PAGE.write_text(with_output(PAGE.read_text("utf-8"), command, output), "utf-8")
        except (subprocess.CalledProcessError, OSError, ValueError) as error:
            failed.append(f"{command} failed, so its figures are as they were: {error}")
        print(f"{command}: {time.monotonic() - start:.0f} s", flush=True)
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
