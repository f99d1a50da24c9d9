"""What the tests run on Intel's driver, through `intel_driver.call`. Results are garbage there, so none is read."""

import numpy as np

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import choose_target
from ov_mlir_ext.conformance.run import tensor_of
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.samples.kernels import KERNELS
from ov_mlir_ext.samples.networks import NETWORKS
from support.random_graphs import random_graph
from support.routes import core, launches, runtime_nodes

SAMPLES = KERNELS | NETWORKS
_MEMORY = ["the default", "USM_DEVICE_BUFFER", "USM_HOST_BUFFER"]


def _compiled(model, route, **config):
    return core().compile_model(
        model, "GPU", config | {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*", "MLIR_ROUTE": route}
    )


def _kernels_run(compiled, calls, memory=None):
    """How many of our kernels the calls launched, or the plugin holds."""
    request, context = compiled.create_infer_request(), core().get_default_context("GPU")
    for port in [*compiled.inputs, *compiled.outputs] if memory else ():
        kind = {"SHARED_MEM_TYPE": memory} if "USM" in memory else {}
        request.set_tensor(port.get_any_name(), context.create_tensor(port.get_element_type(), port.get_shape(), kind))
    with launches() as seen:
        for inputs in calls:
            request.start_async(None if memory else inputs)
            request.wait()
    return len(seen or runtime_nodes(compiled, "CustomGPUPrimitive"))


def self_check_of_each_fallback():
    """The targets whose every probe built and launched, with what the first one lost."""
    device, names = default_device(), []
    target = self_check.target_for(device)
    while target:
        self_check.require(device, target, self_check.checks_of(target))
        names.append(target.name)
        target = target.fallback and choose_target(device.info, target.fallback)
    return names, self_check.setbacks_of(device)


def samples(names, shrink):
    """The kernels of each sample by each route. Single kernels also get each kind of remote tensor."""
    counts = {}
    for name in names:
        sample = SAMPLES[name](shrink)
        for route in ("resident", "plugin"):
            compiled = _compiled(sample.model, route)
            for memory in [None, *_MEMORY * (name in KERNELS)]:
                counts[name, route, memory] = _kernels_run(compiled, sample.calls, memory)
    return counts


def random_graphs(seeds):
    counts = {}
    for seed in seeds:
        for route in ("resident", "plugin"):
            graph = random_graph((seed, 0), "f16", is_whole=True)
            if ov_mlir_ext.explain(graph.model, "*").route_reason == "the whole model converts":
                feeds = [[tensor_of(np.asarray(x)) for x in feed] for feed in graph.feeds]
                counts[seed, route] = _kernels_run(_compiled(graph.model, route), feeds)
    return counts


def programs_and_kernels(name, folder):
    """How many programs the driver built from source for the sample, and how many kernels those gave."""
    sources, build = [], Device._built
    Device._built = lambda self, given, options: sources.append(given) or build(self, given, options)
    sample = SAMPLES[name](4)
    _kernels_run(_compiled(sample.model, "resident", CACHE_DIR=str(folder)), sample.calls)
    texts = [source for source in sources if isinstance(source, str)]
    return len(texts), sum(text.count("__kernel") for text in texts)
