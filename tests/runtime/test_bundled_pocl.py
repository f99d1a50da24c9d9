"""The PoCL that comes with the package, on the CPUs that it gets wrong."""

import pytest

from ov_mlir_ext.base.errors import UnusableDeviceError
from ov_mlir_ext.op.devices import device_named
from ov_mlir_ext.runtime import bundled_pocl, discovery
from support import processes


def test_the_bundled_pocl_has_built_in_functions_that_fit_the_cpu():
    code = """
import pyopencl as cl
device = device_named("pocl")
source = "__kernel void raise(__global float* x) { vstore16(exp(vload16(0, x)), 0, x); }"
x = np.linspace(-1, 1, 16, dtype=np.float32)
buffer, powers = device.upload(x), np.empty_like(x)
cl.Kernel(device.program(source, ""), "raise")(device.queue, (1,), (1,), buffer)
cl.enqueue_copy(device.queue, powers, buffer)
np.testing.assert_allclose(powers, np.exp(x), rtol=1e-6)
"""
    if not any(map(discovery.is_pocl, discovery.all_devices().values())):
        pytest.skip("there is no PoCL")
    try:
        device_named("pocl")
    except UnusableDeviceError as error:
        pytest.skip(str(error))
    processes.run("from ov_mlir_ext.op.devices import device_named" + code)


@pytest.mark.parametrize(
    ("vendor", "family", "flags", "expected"),
    [
        ("AuthenticAMD", 25, "avx2 avx512f", True),
        ("AuthenticAMD", 25, "avx2", False),
        ("GenuineIntel", 6, "avx512f", False),
    ],
)
def test_only_zen4_gets_the_repair(vendor, family, flags, expected):
    assert bundled_pocl.is_zen4(f"vendor_id\t: {vendor}\ncpu family\t: {family}\nflags\t\t: {flags}\n") == expected
