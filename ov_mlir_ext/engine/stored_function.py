"""What an MLIROp holds, which is also what an IR file stores. docs/architecture.md defines the format."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler import pipeline
from ov_mlir_ext.compiler.dump import Dump
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.read.screening import screen
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.engine.kept_caches import KeptCaches
from ov_mlir_ext.program.mlir_text import quoted
from ov_mlir_ext.program.program import Interface, Launch, Program, RefusedFusion

_FORMATS = _PLAIN, _KEEPS_CACHES = "1", "2"


@dataclass(frozen=True)
class StoredFunction:
    """An MLIR function with its options. `node_names` are what the text's locations "node 0", "node 1", … stand for."""

    text: str
    precision: str | None = None
    node_names: tuple[str, ...] = ()
    activation_scale: float | None = None
    kept: KeptCaches | None = None

    def to_attributes(self) -> dict[str, str]:
        scale = {"activation_scale": self.activation_scale} if self.activation_scale else {}
        kept = asdict(self.kept) if self.kept else {}
        options = json.dumps({"precision": self.precision, "nodes": self.node_names, **scale, **kept})
        return {"format_version": _KEEPS_CACHES if kept else _PLAIN, "mlir": self.text, "options": options}

    @staticmethod
    def from_attributes(attributes: Mapping[str, str]) -> StoredFunction:
        if attributes["format_version"] not in _FORMATS:
            raise CompileError(
                f"this MLIROp has format_version {attributes['format_version']!r}, but this release of ov-mlir-ext "
                f"reads only {' and '.join(map(repr, _FORMATS))}. A newer release may read it."
            )
        try:
            options = json.loads(attributes["options"])
            precision, names = options["precision"], tuple(map(str, options["nodes"]))
            settings.check_precision(precision)
            if (scale := options.get("activation_scale")) is not None and not 0 < scale < math.inf:
                raise ValueError(f"activation_scale is {scale}")
            kept = msgspec.convert(options, KeptCaches) if attributes["format_version"] == _KEEPS_CACHES else None
        except (msgspec.ValidationError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise CompileError(f"this MLIROp's options are damaged: {error!r}") from None
        screen(attributes["mlir"])
        return StoredFunction(attributes["mlir"], precision, names, scale, kept)

    @property
    def interface(self) -> Interface:
        return pipeline.interface_of(self.text)

    def nodes_of(self, work: Launch | RefusedFusion) -> list[str]:
        numbers = (int(match[1]) for origin in work.origins if (match := re.fullmatch(r"node (\d{1,9})", origin)))
        return [self.node_names[n] for n in sorted(numbers) if n < len(self.node_names)]

    def _named_text(self) -> str:
        def name(match: re.Match[str]) -> str:
            number = int(match[1])
            return f"loc({quoted(self.node_names[number])})" if number < len(self.node_names) else match[0]

        return re.sub(r'loc\("node (\d{1,9})"\)', name, self.text)

    def options(self, target: Target, constants: frozenset[int] = frozenset()) -> Options:
        scale = self.activation_scale if self.precision == "f16" else None
        return Options(target, self.precision, constants, activation_scale=scale)

    def compile_with(self, options: Options, dump_folder: Path | None = None) -> Program:
        if (folder := dump_folder or settings.dump_folder()) is None:
            program = pipeline.compile_cached(self.text, options)
            for refusal in program.refusals if settings.log.isEnabledFor(logging.DEBUG) else ():
                settings.log.debug("%s refused at %s: %s", refusal.rule, self.nodes_of(refusal), refusal.reason)
            return program
        text = self._named_text()
        return pipeline.compile_text(text, options, Dump(folder, self.interface.name, text + repr(options)))
