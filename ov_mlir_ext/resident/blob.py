"""The format of `export_model`: a mark, and then a ZIP archive of the specs, the weights and the binaries.

Like a plugin's blob, it is for one kind of device and one release: the weights are in the form that the kernels read.
A file in CACHE_DIR is the same, with the binaries alone. With a cipher, either is encrypted behind another mark.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
import openvino as ov

from ov_mlir_ext.base.errors import DeviceError, RunError
from ov_mlir_ext.base.folders import write_atomically
from ov_mlir_ext.compiler.read.screening import screen
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.engine.launching.arenas import Placement
from ov_mlir_ext.engine.launching.weights import Weights
from ov_mlir_ext.engine.loaded import CompiledSpec, LoadedModel, Vouch
from ov_mlir_ext.engine.self_check import with_best_target
from ov_mlir_ext.engine.spec import ModelSpec
from ov_mlir_ext.engine.steps.outline import Outline
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.resident.base_model import import_for_host
from ov_mlir_ext.resident.gpu import Cipher
from ov_mlir_ext.runtime.device import Bytes, Device

_MARK, _ENCRYPTED_MARK = b"ov_mlir_ext resident model 1\n", b"ov_mlir_ext encrypted model\n\n"


def stream_of(source: object) -> io.BytesIO | None:
    """`source`, as `import_model` takes it, as a stream. None unless it is a blob of ours."""
    data = source.getbuffer() if isinstance(source, io.BytesIO) else source
    data = source.data.reshape(-1).view(np.uint8).data if isinstance(source, ov.Tensor) else data
    if not isinstance(data, bytes | memoryview) or data[: len(_MARK)] not in (_MARK, _ENCRYPTED_MARK):
        return None
    return source if isinstance(source, io.BytesIO) else io.BytesIO(data)


def _weights_layout(parts: Sequence[CompiledSpec]) -> str:
    """A digest that is equal for programs that want the same bytes in the same buffers."""
    programs = [program for part in parts for program in part.programs]
    setups = [[(step.kernel.digest, step.inputs, step.output) for step in program.setup] for program in programs]
    return hashlib.sha256(repr((setups, [sorted(program.weights) for program in programs])).encode()).hexdigest()


def _binaries_folder(device: Device) -> str:
    return f"binaries/{hashlib.sha256(device.identity.encode()).hexdigest()}/"


@contextmanager
def _archive(
    stream: IO[bytes], device: Device, kernels: Sequence[Kernel], cipher: Cipher | None
) -> Iterator[zipfile.ZipFile]:
    plain = io.BytesIO() if cipher else stream
    plain.write(_MARK)
    with zipfile.ZipFile(plain, "w") as archive:
        binaries = device.binaries(kernels)
        numbers = {binary: n for n, binary in enumerate(dict.fromkeys(binaries.values()))}
        for binary, n in numbers.items():
            archive.writestr(f"{_binaries_folder(device)}{n}", binary)
        index = {digest: numbers[binary] for digest, binary in binaries.items()}
        archive.writestr(f"{_binaries_folder(device)}index.json", msgspec.json.encode(index))
        yield archive
    if cipher and isinstance(plain, io.BytesIO):
        stream.writelines([_ENCRYPTED_MARK, cipher.encrypt(plain.getvalue())])


def _opened(stream: io.BytesIO, cipher: Cipher | None) -> zipfile.ZipFile:
    if stream.getbuffer()[: len(_MARK)] != _ENCRYPTED_MARK:
        return zipfile.ZipFile(stream)
    if cipher is None:
        raise ValueError("it is encrypted, so it needs CACHE_ENCRYPTION_CALLBACKS")
    if not (plain := cipher.decrypt(bytes(stream.getbuffer()[len(_MARK) :]))).startswith(_MARK):
        raise ValueError("CACHE_ENCRYPTION_CALLBACKS don't decrypt it")
    return zipfile.ZipFile(io.BytesIO(plain))


def _binaries(archive: zipfile.ZipFile, device: Device) -> dict[str, bytes]:
    """The binaries for this device, by their kernels' digests."""
    if f"{(folder := _binaries_folder(device))}index.json" not in archive.namelist():
        return {}
    index = msgspec.json.decode(archive.read(f"{folder}index.json"), type=dict[str, int])
    binaries = {n: archive.read(f"{folder}{n}") for n in set(index.values())}
    return {digest: binaries[n] for digest, n in index.items()}


def write(
    outline: Outline,
    parts: Sequence[LoadedModel],
    native: Sequence[ov.CompiledModel],
    stream: IO[bytes],
    cipher: Cipher | None,
) -> None:
    kernels = [kernel for part in parts for kernel in part.compiled.kernels]
    with _archive(stream, parts[0].device, kernels, cipher) as archive:
        contents = outline, [part.spec for part in parts], len(native)
        archive.writestr("model.json", msgspec.json.encode(contents, enc_hook=str))
        archive.writestr("weights/layout", _weights_layout([part.compiled for part in parts]))
        for number, model in enumerate(native):
            archive.writestr(f"native/{number}", model.export_model().getvalue())
        for number, runner in enumerate(runner for part in parts for runner in part.runners):
            for n in runner.weights.sizes:
                archive.writestr(f"weights/{number}/{n}", runner.weights.read(n).data)


def read(
    core: ov.Core, stream: io.BytesIO, device: Device, cipher: Cipher | None
) -> tuple[Outline, list[LoadedModel], list[ov.CompiledModel]]:
    """The model's outline, its parts on the device, and those on the CPU plugin."""
    try:
        with _opened(stream, cipher) as archive:
            contents = archive.read("model.json")
            outline, specs, natives = msgspec.json.decode(contents, type=tuple[Outline, list[ModelSpec], int])
            for function in (function for spec in specs for function in spec.functions):
                screen(function.stored.text)
            compiled = with_best_target(device, partial(_built_from, archive, specs, device))
            folders = (f"weights/{number}" for number in itertools.count())
            parts = [
                LoadedModel(own, [Weights(x, _weights(archive, next(folders), x)) for x in own.placements])
                for own in compiled
            ]
            return outline, parts, [import_for_host(core, archive.read(f"native/{n}")) for n in range(natives)]
    except Exception as error:  # zipfile raises many kinds
        if isinstance(error, DeviceError):
            raise
        raise RunError(f"the exported model can't be imported: {error}") from None


def _built_from(
    archive: zipfile.ZipFile, specs: Sequence[ModelSpec], device: Device, target: Target, vouch: Vouch
) -> list[CompiledSpec]:
    compiled = [CompiledSpec(spec, device, target, vouch=vouch) for spec in specs]
    vouch(kernels := [kernel for own in compiled for kernel in own.kernels], False)
    if archive.read("weights/layout").decode() != _weights_layout(compiled):
        raise ValueError("it was exported for another kind of device, or by another release of ov-mlir-ext")
    device.load_binaries(kernels, _binaries(archive, device))
    return compiled


def _weights(archive: zipfile.ZipFile, folder: str, placement: Placement) -> Iterator[tuple[int, Bytes]]:
    for n, size in placement.weight_bytes.items():
        if len(data := archive.read(f"{folder}/{n}")) < size:
            raise ValueError("a weight is too short")
        yield n, np.frombuffer(data, np.uint8)


def build_through_cache(
    folder: str, specs: Sequence[ModelSpec], device: Device, cipher: Cipher | None, kernels: Sequence[Kernel]
) -> bool:
    """Whether CACHE_DIR had the model, perhaps only as a draft. It gets the binaries that it lacks.

    A damaged or unwritable file only costs time.
    """
    key, stored = repr((device.identity, [x.cache_key for x in specs], cipher is None)), dict[str, bytes]()
    path = Path(folder, f"mlir-{hashlib.sha256(key.encode()).hexdigest()[:32]}.blob")
    with suppress(Exception), _opened(io.BytesIO(path.read_bytes()), cipher) as archive:  # zipfile raises many kinds
        stored = _binaries(archive, device)
    device.load_binaries(kernels, stored)
    if not (wanted := {kernel.digest for kernel in kernels}) <= stored.keys():
        with _archive(stream := io.BytesIO(), device, kernels, cipher):
            pass
        with suppress(OSError):
            write_atomically(path, stream.getvalue())
    return not wanted.isdisjoint(stored)
