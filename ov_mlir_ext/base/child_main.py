"""The script that a `Child` runs."""

import os
import pickle
import sys
from importlib import import_module, util

READY = b"ready\n"  # the line before each answer
_PACKAGE = "ov_mlir_ext"


def _serve() -> None:
    calls, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a driver may print
    while calls.peek(1):
        sys.path[:] = pickle.load(calls)
        if _PACKAGE not in sys.modules and (spec := util.find_spec(_PACKAGE)):
            # The package's __init__ would import OpenVINO and MLIR, which takes longer than building a kernel.
            sys.modules[_PACKAGE] = util.module_from_spec(spec)
            import_module(f"{_PACKAGE}.base.checkout")
        function, arguments = pickle.load(calls)
        answers.write(b"\n" + READY)
        answers.flush()
        answers.write(pickle.dumps(function(*arguments)))
        answers.flush()


if __name__ == "__main__":
    _serve()
