"""The cases of the Fourier transforms."""

from __future__ import annotations

import numpy as np
import openvino as ov
import openvino.opset16 as ops
from numpy.lib.stride_tricks import sliding_window_view

from ov_mlir_ext.conformance.case import Array, Case, integers, like

_WINDOW, _STEP = [0.25, 0.5, 1, 1, 0.5, 0.25], 2


def _complex(pairs: Array) -> Array:
    return np.asarray(pairs @ np.array([1, 1j]))


def _pairs(numbers: Array) -> Array:
    return np.stack([numbers.real, numbers.imag], -1)


def _framing(x: ov.Node) -> list[ov.Node]:
    return [like(x, _WINDOW), ops.constant(np.int64(len(_WINDOW))), ops.constant(np.int64(_STEP))]


def _stft(x: Array) -> Array:
    return _pairs(np.fft.rfft(sliding_window_view(x, len(_WINDOW), -1)[:, ::_STEP] * _WINDOW))


def _istft(spectra: Array) -> Array:
    frames = np.fft.irfft(_complex(spectra).T) * _WINDOW
    places = np.arange(len(frames))[:, None] * _STEP + np.arange(len(_WINDOW))
    totals, weights = (np.bincount(places.ravel(), x.ravel()) for x in np.broadcast_arrays(frames, np.square(_WINDOW)))
    return np.asarray(totals / weights)


_SPECTRA = ((3, 12, 2),)

CASES = [
    Case("DFT", lambda x: ops.dft(x, integers(1)), lambda x: _pairs(np.fft.fft(_complex(x))), _SPECTRA, static=2),
    Case("IDFT", lambda x: ops.idft(x, integers(1)), lambda x: _pairs(np.fft.ifft(_complex(x))), _SPECTRA, static=2),
    Case("RDFT", lambda x: ops.rdft(x, integers(1), integers(22)), lambda x: _pairs(np.fft.rfft(x, 22))),
    Case("IRDFT", lambda x: ops.irdft(x, integers(1), integers(9)), lambda x: np.fft.irfft(_complex(x), 9), _SPECTRA),
    Case("STFT", lambda x: ops.stft(x, *_framing(x), False), _stft),
    Case("ISTFT", lambda x: ops.istft(x, *_framing(x), False, False), _istft, ((4, 5, 2),)),
]
