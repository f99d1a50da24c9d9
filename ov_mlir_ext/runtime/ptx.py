"""Instructions of `sm_90a`, a PTX target that no build option selects. The source has them as PTX comments."""

from __future__ import annotations

import re

from ov_mlir_ext._errors import BuildError

MARK = "//sm_90a "


def uncovered(binary: bytes) -> bytes:
    """NVIDIA's binaries are PTX text. A comment "resident N" asks for N work-groups on each compute unit."""
    text, targets = re.subn(r"(?m)^\.target sm_90\b", ".target sm_90a", binary.decode(errors="replace"))
    if not targets or MARK not in text:
        raise BuildError("the driver's binary is no PTX for sm_90 with its comments, so wgmma can't be used")
    asks = MARK + r"resident (\d+)"
    resident = min(map(int, re.findall(asks, text)), default=1)
    text = re.sub(r"(?m)^\.reqntid .*", rf"\g<0>\n.minnctapersm {resident}", re.sub(asks, "", text))
    return text.replace(MARK, "").encode()
