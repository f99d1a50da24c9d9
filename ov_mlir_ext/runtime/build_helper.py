"""What a helper process does for `builders.py`. It imports nothing else of ours, so that it starts quickly."""

from functools import cache

import pyopencl as cl


@cache
def _context(platform_name: str, number: int) -> cl.Context:
    platform = next(platform for platform in cl.get_platforms() if platform.name == platform_name)
    return cl.Context([platform.get_devices()[number]])


def build_binary(platform_name: str, number: int, source: str, options: str) -> bytes:
    """A source's binary, which is empty if the build fails. The parent then builds it again, to get the log."""
    try:
        program = cl.Program(cl._cl._Program(_context(platform_name, number), source))
        return bytes(program.build(options.split()).get_info(cl.program_info.BINARIES)[0])
    except cl.Error:
        return b""
