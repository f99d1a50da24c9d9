"""The peer of a whole model: PyTorch in f16, eager and compiled, each replayed from a CUDA graph.

Without the graph, PyTorch waits for the host on small models, which would flatter us.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from harness import check, host_time, torch_time
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def for_peer(network: torch.nn.Module) -> torch.nn.Module:
    """Moves the network to the device in f16, and drops its attention masks, since no input here is padded.

    While it is captured or compiled, transformers would build a mask of all ones, and that rules out flash attention.
    It builds none for an attention that is registered under a new name.
    """
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    for module in network.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.config._attn_implementation = "unmasked"
    return network.cuda().half()


class Replay:
    """A CUDA graph of one call, with fixed buffers for its inputs and results. `peak_bytes` omits the weights."""

    @torch.inference_mode()
    def __init__(self, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> None:
        self._function = function  # the graph reads its weights, but doesn't keep them alive
        given = (torch.from_numpy(array).cuda() for array in arrays)
        self._arrays, self._inputs = arrays, [x.half() if x.is_floating_point() else x for x in given]
        for _ in range(3):  # these compile, and choose their kernels
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            function(*self._inputs)
        self.peak_bytes = torch.cuda.max_memory_allocated() - held + sum(x.nbytes for x in self._inputs)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            results = function(*self._inputs)
        self._results = results if isinstance(results, tuple) else (results,)

    def device_time(self) -> float:
        return torch_time(self._graph.replay)

    @torch.inference_mode()
    def with_numpy(self) -> list[np.ndarray]:
        """Makes a call that takes and returns the same host types as ours."""
        for buffer, array in zip(self._inputs, self._arrays, strict=True):
            buffer.copy_(torch.from_numpy(array).cuda())
        self._graph.replay()
        return [result.float().cpu().numpy() for result in self._results]

    def copy_time(self) -> float:
        """The time of `.cuda()` for the inputs and `.cpu()` for the results, with no work between them."""
        results = [result.float() for result in self._results]
        return host_time(lambda: ([torch.from_numpy(x).cuda() for x in self._arrays], [y.cpu() for y in results]))


@dataclass(frozen=True)
class PeerTimes:
    eager: float
    compiled: float
    with_numpy: float  # of the faster one
    copies: float

    @property
    def best(self) -> float:
        return min(self.eager, self.compiled)


class Peer:
    def __init__(self, eager: Callable[..., Any], compiled: Callable[..., Any], arrays: Sequence[np.ndarray]) -> None:
        self._replays = [Replay(function, arrays) for function in (eager, compiled)]

    def times(self, expected: torch.Tensor, tolerance: float) -> PeerTimes:
        for replay in self._replays:
            check(replay.with_numpy()[0], expected, tolerance)
        eager, compiled = (replay.device_time() for replay in self._replays)
        with_numpy = min(host_time(replay.with_numpy) for replay in self._replays)
        return PeerTimes(eager, compiled, with_numpy, self._replays[0].copy_time())


PEER_COLUMNS = ["PyTorch eager", "torch.compile", "ours, remote tensors", "PyTorch, NumPy", "ours, NumPy"]


def compared(peer: PeerTimes, remote: float, with_numpy: float) -> list[str]:
    """The cells under `PEER_COLUMNS`."""
    times = [f"{time:.2f}" for time in (peer.eager, peer.compiled)]
    return [*times, over(remote, peer.best), f"{peer.with_numpy:.2f}", over(with_numpy, peer.with_numpy)]


def over(ours: float, peers: float) -> str:
    return f"{ours:.2f} ({ours / peers:.2f}×)"
