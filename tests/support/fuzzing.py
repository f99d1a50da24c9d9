"""Runs a random graph in a child process. The plugins crash on some, and on NVIDIA one fault ruins the context."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

import ov_mlir_ext
from ov_mlir_ext.conformance.run import tensor_of
from support.random_graphs import random_graph
from support.routes import as_array, core, launches, layers_in

_SECONDS = 300
_GRAPHS_PER_CHILD = 100  # the drivers keep memory for every program that they have built
NO_KERNEL = "no kernel had anything to do"


def first_difference(compiled, graph):
    """The first feed comes several times, and two requests take turns.

    Not if a result is empty: the GPU plugin then crashes on a request that follows another, with or without us.
    """
    has_empty = any(arrays[0].size == 0 for value in graph.outputs for arrays in value.runs)
    requests = [compiled.create_infer_request() for _ in range(1 if has_empty else 2)]
    for turn, feed in enumerate([0, *range(len(graph.feeds)), 0]):
        request = requests[turn % len(requests)]
        request.infer([tensor_of(np.asarray(array)) for array in graph.feeds[feed]])
        for n, (value, tensor) in enumerate(zip(graph.outputs, request.output_tensors, strict=True)):
            if difference := value.differs(as_array(tensor), feed):
                return f"wrong: output {n} of feed {feed}: {difference}"
    return None


def graph_for(route, seed):
    return random_graph(seed, route.precision, is_whole=route.launcher == "resident")


def fault_here(route, seed, with_mlir):
    graph, host = graph_for(route, seed), "CPU" if route.launcher == "evaluate" else "GPU"
    config = {
        "INFERENCE_PRECISION_HINT": route.precision,
        "GPU_ENABLE_MLIR": with_mlir,
        "MLIR_PATTERNS": graph.patterns,
        "MLIR_ROUTE": "resident" if route.launcher == "resident" else "plugin",
    }
    os.environ["OV_MLIR_STRICT"] = "1"
    try:
        compiled = core().compile_model(graph.model, host, config)
        with launches() as seen:
            difference = first_difference(compiled, graph)
    except (RuntimeError, ov_mlir_ext.MLIRError) as error:
        return f"error: {error}"
    return difference or (NO_KERNEL if with_mlir and not (seen or layers_in(compiled)) else None)


def _set_variables(variables):
    """Some OpenCL loaders cut up the variables that a child would inherit, but not Python's copy of them."""
    os.environ.update(variables)


class Child:
    """It serves graphs until one raises, crashes or hangs."""

    def __init__(self):
        self._pool, self._graphs = None, 0

    def fault(self, route, seed, with_mlir):
        """None if all results are right. A crash may be the fault of an earlier graph, so it has to happen twice."""
        fault = self._attempt(route, seed, with_mlir)
        if fault and fault.startswith("crash"):
            print(f"{seed} is run again after a {fault}")
            return self._attempt(route, seed, with_mlir)
        return fault

    def _attempt(self, route, seed, with_mlir):
        if self._pool is None:
            spawn, variables = multiprocessing.get_context("spawn"), [dict(os.environ)]
            self._pool = ProcessPoolExecutor(1, spawn, _set_variables, variables)
        self._graphs += 1
        try:
            fault = self._pool.submit(fault_here, route, seed, with_mlir).result(_SECONDS)
        except (BrokenProcessPool, TimeoutError) as error:
            fault = f"crash: {error!r}"
        if self._graphs % _GRAPHS_PER_CHILD == 0 or (fault and (fault.startswith("crash") or "CL_" in fault)):
            self.stop()
        return fault

    def stop(self):
        for process in multiprocessing.active_children():
            process.kill()
        self._pool = None
