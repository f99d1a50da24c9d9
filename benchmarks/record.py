"""Runs the commands on the pages under results/, and puts their tables in place of the pages'.

Then it rewrites the headline tables and the plots from those.
"""

from __future__ import annotations

import argparse
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
TABLE = re.compile(r"(?m)(?:^\|.*\n)+")
# A line that starts with a command and ends with a colon, and all up to the next such line.
_COMMAND = r"^`([^`\n]*benchmarks/[^`\n]*)`([^\n]*):\n"
_PART = re.compile(rf"(?ms){_COMMAND}(.*?)(?={_COMMAND}|\Z)")


def pages() -> list[Path]:
    return sorted(RESULTS.glob("*.md"))


def script_of(command: str) -> Path:
    return ROOT / next(word for word in command.split() if word.startswith("benchmarks/"))


def _part_of(script: str) -> re.Match[str]:
    parts = (part for page in pages() for part in _PART.finditer(page.read_text("utf-8")))
    (found,) = (part for part in parts if part[1].endswith(f"/{script}"))
    return found


def machine_of(script: str) -> str:
    return _part_of(script)[2].removeprefix(", on ")


def tables_of(script: str) -> list[list[list[str]]]:
    """The rows of cells under a script's command, without the headers."""
    tables = (table.splitlines()[2:] for table in TABLE.findall(_part_of(script)[3]))
    return [[[cell.strip() for cell in row.split("|")[1:-1]] for row in rows] for rows in tables]


def with_output(page: str, command: str, output: str) -> str:
    """The page with a command's tables replaced by those in its output, where a line in italics names the machine."""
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
    commands = [(page, part[1]) for page in pages() for part in _PART.finditer(page.read_text("utf-8"))]
    for page, command in commands:
        if scripts and script_of(command).name not in scripts:
            continue
        start = time.monotonic()
        try:
            print(output := _run(command))
            page.write_text(with_output(page.read_text("utf-8"), command, output), "utf-8")
        except (subprocess.CalledProcessError, OSError, ValueError) as error:
            failed.append(f"{command} failed, so its figures are as they were: {error}")
        print(f"{command}: {time.monotonic() - start:.0f} s", flush=True)
    for summary in ("headline.py", "plot.py"):
        _run(f"python benchmarks/{summary}")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
