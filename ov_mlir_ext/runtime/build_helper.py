"""A script that builds programs for `builders.py`. It imports nothing of ours, so that it starts quickly."""

import os
import pickle
import sys


def serve() -> None:
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a driver may print
    sys.path[:], platform_name, number = pickle.load(requests)
    import pyopencl as cl

    device = next(own for own in cl.get_platforms() if own.name == platform_name).get_devices()[number]
    context = cl.Context([device])
    while True:
        source, options = pickle.load(requests)
        try:
            own = cl._cl._Program(context, source)
            binary = bytes(cl.Program(own).build(options.split()).get_info(cl.program_info.BINARIES)[0])
        except cl.Error:
            binary = b""
        pickle.dump(binary, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
