"""No kernel runs on a device that hasn't shown that it computes correctly."""

import re

import pytest

from ov_mlir_ext.compiler.targets import TARGETS, offline_target
from ov_mlir_ext.compiler.targets.description import read_source
from ov_mlir_ext.engine.probes import chain_probes, probes_for
from ov_mlir_ext.runtime import discovery
from support import processes
from support.routes import needs_cpu_plugin

HELPERS = ["gather_codes", "half_at", "plain_rows", "plain_packed", "plain_transposed", "plain_write_"]
LEFT_OUT = {
    "xe2": [*HELPERS, "read_rows_8", "read_rows_16"],  # the instruction of read_rows_32, for lower blocks
    "xe-hpg": [*HELPERS, "mma_u8_s8"],  # only xe2's kernels call it
    "xe-lp": [*HELPERS, "in_any_lane"],  # only attention on a matrix unit calls it
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_probes_call_every_primitive(name):
    target = offline_target(name)
    programs = [probe.program for probe in probes_for(target)]
    bodies = "".join(launch.kernel.body for program in programs for launch in program.launches)
    chained = chain_probes(target.with_chains(True)) if target.has_prefetch else []
    bodies += "".join(chain.kernel.body for probe in chained for chain in probe.program.chains)
    bodies = bodies.replace("MLIR_READ_ONCE", "mlir_stream")  # the macro that calls it
    files = [file for file in target.primitives if "twin" not in file] + ["hopper.cl"] * (name == "hopper")
    defined = set(re.findall(r"(?m)^(?:#define|MLIR_INLINE \w+) (mlir_\w+)", "".join(map(read_source, files))))
    defined -= {f"mlir_{primitive}" for primitive in LEFT_OUT.get(name, [])}
    defined |= {f"mlir_{way}_{type_}" for way in ("from", "to") for type_ in ("f16", "bf16")}
    defined |= {f"mlir_mma_{dtype.value}" for dtype in target.matrix_types}
    assert {primitive for primitive in defined if primitive not in bodies} == set()


BROKEN_DRIVER = """
import logging, re
from ov_mlir_ext.runtime.device import Device
logging.basicConfig(stream=sys.stdout, format="%(message)s")
build = Device.program
def damaged(self, source, *arguments):
    is_broken = sys.argv[1] in self.label
    return build(self, re.sub(sys.argv[2], sys.argv[3], source) if is_broken else source, *arguments)
Device.program = damaged
model, arrays, expected = small_attention()
compiled = core().compile_model(model, "CPU", ON)
EVALUATE.check(compiled(arrays)[0], expected)
print(ov_mlir_ext.what_runs(compiled))
"""


@needs_cpu_plugin
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("typedef int mlir_index", "#error unknown target CPU", "failed to build (error: unknown target CPU"),
        (r"\(bits\) << 16", "(bits) << 15", "4-bit MatMul differs from NumPy's"),
    ],
)
def test_a_device_that_fails_leaves_the_model_to_stock_with_one_warning(tmp_path, old, new, cause):
    printed = processes.run(
        BROKEN_DRIVER, "Intel(R) OpenCL", old, new, OV_MLIR_CACHE_DIR=tmp_path, OV_MLIR_DEVICE="intel(r) opencl"
    )
    warning, execution = printed.splitlines()
    assert cause in warning
    assert "`cpu` extra" in warning
    assert execution.startswith("no MLIR, since")


@needs_cpu_plugin
def test_choosing_skips_a_device_that_fails(tmp_path):
    if len(discovery.all_devices()) < 2:
        pytest.skip("there is only one device")
    pocl_first = "from ov_mlir_ext.runtime import discovery\n"
    pocl_first += "discovery._best_first = lambda devices: sorted(devices, key=discovery.is_pocl, reverse=True)\n"
    arguments = ("Portable", "typedef int mlir_index", "#error unknown target CPU")
    printed = processes.run(pocl_first + BROKEN_DRIVER, *arguments, OV_MLIR_CACHE_DIR=tmp_path, OV_MLIR_DEVICE="")
    assert "MLIR kernels: 1 attention" in printed
    assert "Portable" not in printed.splitlines()[-1]
