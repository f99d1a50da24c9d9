"""Real exports without their weights, so that they fit in the repository. Run it to add one to `skeletons/`.

A skeleton has the XML as optimum-intel wrote it, and the small constants. Of each large one it has a sample, from
which random weights are drawn again.
"""

from __future__ import annotations

import argparse
import json
import shutil
import zlib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import openvino as ov
import openvino.opset13 as ops

FOLDER = Path(__file__).with_name("skeletons")
NAMES = sorted(path.stem for path in FOLDER.glob("*.npz"))
_ITEM_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "i32": 4, "f64": 8, "i64": 8}
_SAMPLE = 256  # values, so that a random byte picks one
_SMALL, _LARGE = 1024, 2**24  # bytes. A constant between those is kept if it compresses well, as a mask does.


def model_of(name: str, has_weights: bool = True) -> ov.Model:
    """Without weights, the large constants are zeros, which take no memory."""
    saved, rng = np.load(FOLDER / f"{name}.npz"), np.random.default_rng(0)
    table = saved["table"]
    data = np.zeros((table[:, 0] + table[:, 1]).max(), np.uint8)
    pieces = np.split(saved["pieces"], table[:-1, 3].cumsum())
    for (offset, size, item, _), piece in zip(table, pieces, strict=True):
        if not item:
            data[offset : offset + size] = piece
        elif has_weights:
            picks = np.frombuffer(rng.bytes(size // item), np.uint8)
            data[offset : offset + size] = _centred(piece.copy().view(f"u{item}"))[picks].view(np.uint8)
    return ov.Core().read_model(saved["xml"].tobytes(), ov.Tensor(data))


def config_of(name: str) -> dict[str, Any]:
    """The architecture, as transformers saved it."""
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def is_hybrid(name: str) -> bool:
    return "linear_attention" in (config_of(name).get("layer_types") or ())


def bytes_a_token(name: str, model: ov.Model) -> int:
    """The bytes of the matrices that a token is multiplied by, with their scales. Only its own experts count."""
    behind: dict[int, dict[int, int]] = {}  # for each node that reads constants alone, their bytes by their ids
    config, read = config_of(name), dict[int, float]()
    for node in model.get_ordered_ops():
        sources = [behind.get(value.get_node().get_instance_id()) for value in node.input_values()]
        if (type_ := node.get_type_name()) == "Constant":
            behind[node.get_instance_id()] = {node.get_instance_id(): node.get_byte_size()}
        elif sources and None not in sources:
            behind[node.get_instance_id()] = {key: size for own in sources for key, size in own.items()}
        elif type_ == "MatMul" and sources[1]:
            shape = node.get_input_shape(1)
            share = config["num_experts_per_tok"] / shape[0] if len(shape) == 3 and shape[0] > 1 else 1
            read |= {key: share * size for key, size in sources[1].items()}
    return round(sum(read.values()))


def with_last_logits(model: ov.Model, count: int) -> ov.Model:
    """A copy of a language model that gives logits only for so many positions."""
    head = (model := model.clone()).get_results()[0].input_value(0).get_node()
    last = ops.slice(head.input_value(0), *(np.array([n]) for n in (-count, 2**62, 1, 1)))
    head.input(0).replace_source_output(last.output(0))
    model.validate_nodes_and_infer_types()
    return model


def _centred(sample: np.ndarray) -> np.ndarray:
    """Mirrors half of a sample of 16-bit floats or of unsigned levels, if it lies on both sides of its middle.

    So few values have a mean, which would add up along each row of a matrix.
    """
    if sample.itemsize > 2 or not 0.3 < (sample >> 8 * sample.itemsize - 1).mean() < 0.7:
        return sample
    half = sample[: _SAMPLE // 2]
    return np.concatenate([half, half ^ 0x8000 if sample.itemsize == 2 else ~half])


def add(export: Path) -> None:
    xml, rng = export / "openvino_model.xml", np.random.default_rng(0)
    data, rows, pieces = np.memmap(xml.with_suffix(".bin"), np.uint8, "r"), [], []
    found = ElementTree.parse(xml).iterfind(".//layer[@type='Const']/data")
    types = {(int(x.attrib["offset"]), int(x.attrib["size"])): x.attrib["element_type"] for x in found}
    for (offset, size), type_ in types.items():
        own, head = data[offset : offset + size], data[offset : offset + min(size, 2**16)]
        is_kept = size <= _SMALL or (size < _LARGE and 8 * len(zlib.compress(head)) < len(head))
        item = 0 if is_kept else _ITEM_BYTES.get(type_, 1)
        pieces.append(rng.choice(own.view(f"u{item}"), _SAMPLE).view(np.uint8) if item else own)
        rows.append((offset, size, item, len(pieces[-1])))
    parts = {"xml": np.fromfile(xml, np.uint8), "table": np.array(rows), "pieces": np.concatenate(pieces)}
    np.savez_compressed(FOLDER / f"{export.name}.npz", **parts)
    shutil.copy(export / "config.json", FOLDER / f"{export.name}.json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="a folder from optimum-intel")
    add(parser.parse_args().export)
