"""In a checkout, `converters` and `patterns` are links to folders beside the package. Git for Windows writes a link as
a small text file, so there the package looks in the checkout itself.
"""

import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
UNLINKED = [PACKAGE.with_name(name) for name in ("converters", "patterns") if (PACKAGE / name).is_file()]

if UNLINKED:
    sys.modules[PACKAGE.name].__path__.append(str(PACKAGE.parent))
