"""One kernel as a custom layer: its source, its names, and the shape of its output."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

import openvino as ov

from ov_mlir_ext.gpu_plugin.config_file import LayerEntry
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.kernel import C_STORAGE, Kernel
from ov_mlir_ext.program.mlir_text import identifier
from ov_mlir_ext.program.program import WIDE_INDEX_OPTION
from ov_mlir_ext.program.symbolic import Expr, ceil_divide, expr, maximum, minimum

# The plugin starts each source with "// Layer NODE using Custom Layer TYPE".
_TITLE_JOINT = " using Custom Layer "
MOST_COPIES = 128
_C_TYPES = {"f32": "float", "f16": "half", "i32": "int", "i8": "char", "u8": "uchar"}
# Types with the same number here are read in the same way. A kernel reads a float input of either width.
_KINDS = {"float": 1, "half": 1, "int": 2, "char": 3, "uchar": 3}
_KIND_MACROS = "".join(f"#define KIND_{name} {kind}\n" for name, kind in _KINDS.items())
_KIND_MACROS += "#define KIND_OF_(type) KIND_##type\n#define KIND_OF(type) KIND_OF_(type)\n"


def _alignments(name: str, port: str) -> str:
    vector, line = f"{port}_OFFSET % 16 == 0", f"{port}_OFFSET * sizeof({port}_TYPE) % 64 == 0"
    return f"#define {name}_ALIGNED ({vector})\n#define {name}_ON_A_LINE ({line})\n"


@dataclass(frozen=True)
class Layer:
    """A kernel with the types and launch size of one use. `port_types` are those of the inputs, and then the output's.

    With no `groups`, the output's first dimension is the number of work-groups. A layer that `grows` has one more
    input, whose shape tells its capacity. The kernel's last input is the vector [0, shapes agree, sizes…], and
    `size_places` says where its sizes are in that.
    """

    kernel: Kernel
    pattern: str
    port_types: tuple[str, ...]
    groups: int | None
    wide_index: bool
    grows: bool
    size_places: tuple[int, ...]

    @property
    def retyped(self) -> list[int]:
        """The inputs whose float type the plugin picks."""
        return [n for n, name in enumerate(self.port_types[:-1]) if name in ("f16", "f32")]

    @property
    def entry(self) -> str:
        return f"mlir_{identifier(self.pattern)}_{self.kernel.kind}"

    @property
    def options(self) -> str:
        return f"{self.kernel.options} {WIDE_INDEX_OPTION}" if self.wide_index else self.kernel.options

    @property
    def global_size(self) -> str:
        return f"B*{self.kernel.group_size}" if self.groups is None else str(self.groups * self.kernel.group_size)

    @cached_property
    def _signature(self) -> str:
        parameters = [f"const __global INPUT{n}_TYPE* restrict input{n}" for n in range(len(self.kernel.inputs))]
        parameters += [*["const __global int* capacity"] * self.grows, "__global OUTPUT0_TYPE* restrict output"]
        return f"__kernel {self.kernel.attributes}\nvoid {self.entry}(\n    " + ",\n    ".join(parameters) + ")"

    @cached_property
    def source(self) -> str:
        """The layer's OpenCL C.

        A port may be a view into a larger or padded buffer, so each pointer starts at the plugin's offset.
        """
        kernel, macros, pointers = self.kernel, [], []
        for n, dtype in enumerate(kernel.inputs):
            macros.append(f"#ifndef INPUT{n}_FORMAT_BFYX\n#error input {n} is not flat\n#endif\n")
            macros.append(_alignments(f"in{n}", f"INPUT{n}"))
            if dtype is DType.F32:
                macros.append(f"#define in{n}_HALF {f'(sizeof(INPUT{n}_TYPE) == 2)' if n in self.retyped else 0}\n")
            pointer = f"const __global {C_STORAGE[dtype]}*"
            pointers.append(f"  {pointer} in{n} = ({pointer})(input{n} + INPUT{n}_OFFSET);\n")
        macros.append("#ifndef OUTPUT0_FORMAT_BFYX\n#error the output is not flat\n#endif\n")
        macros.append(_alignments("out", "OUTPUT0"))
        pointer = f"__global {C_STORAGE[kernel.output]}*"
        pointers.append(f"  {pointer} out = ({pointer})(output + OUTPUT0_OFFSET);\n")
        if self.size_places:
            last = len(kernel.inputs) - 1
            listed = ", ".join(f"sizes[{place}]" for place in self.size_places)
            pointers[last] = pointers[last].replace(f" in{last} ", " sizes ")
            pointers.append(f"  if (!sizes[1]) return;\n  const int in{last}[] = {{{listed}}};\n")
        head = f"{kernel.prelude}\n{self._type_checks}{''.join(macros)}"
        return f"{head}\n{self._signature} {{\n{''.join(pointers)}{kernel.body}}}\n"

    @property
    def _type_checks(self) -> str:
        """C code that fails the build if the plugin stores a tensor in another type than the graph says."""
        return _KIND_MACROS + "".join(
            f"#if KIND_OF({port}_TYPE) != {_KINDS[_C_TYPES[name]]}\n#error {port} is not {name}\n#endif\n"
            for port, name in zip(self._ports, self.port_types, strict=True)
        )

    @property
    def _ports(self) -> list[str]:
        return [*(f"INPUT{n}" for n in range(len(self.kernel.inputs))), "OUTPUT0"]

    @property
    def plain_port_macros(self) -> str:
        """What the plugin defines when no port is a view or padded."""
        types = (_C_TYPES[name] for name in self.port_types)
        return "".join(
            f"#define {port}_TYPE {type_}\n#define {port}_OFFSET 0\n#define {port}_FORMAT_BFYX\n"
            for port, type_ in zip(self._ports, types, strict=True)
        )

    def with_body_for_plain_ports(self, body: str, before: str = "") -> str:
        """A source that uses `body` if the plugin defines `plain_port_macros`, and the general kernel otherwise."""
        are_plain = " && ".join(f"{port}_OFFSET == 0 && defined({port}_FORMAT_BFYX)" for port in self._ports)
        floats = "".join(f"typedef char f32_{n}[sizeof(INPUT{n}_TYPE) == 4 ? 1 : -1];\n" for n in self.retyped)
        quick = f"{self._type_checks}{floats}{before}{self._signature} {{\n{body}}}\n"
        return f"#if {are_plain}\n{quick}#else\n{self.source}#endif\n"

    @cached_property
    def name(self) -> str:
        """The layer's type name. The plugin's cache doesn't look at the sources, so the name must change with them."""
        digest = hashlib.sha256("\n".join([self.source, self.options, self.global_size]).encode()).hexdigest()
        return f"{self.entry}_{digest[:20]}"

    def copy(self, number: int, copies: int) -> tuple[str, LayerEntry]:
        """The node name and the layer description for one of `copies` nodes that run this same layer.

        The plugin builds equal sources only once, but it starts each with the comment "Layer NODE using Custom Layer
        TYPE", and node names must differ. So all copies have the same comment, and divide it between NODE and TYPE at
        different places.
        """
        family, place = divmod(number, MOST_COPIES)
        type_name = _TITLE_JOINT * (min(copies, MOST_COPIES) - 1 - place) + self.name
        inputs, size = len(self.kernel.inputs) + self.grows, self.kernel.group_size
        # The plugin would copy a dynamic output to give it a format, and confuses a static one's axes without.
        formats = ("ANY" if self.grows else "BFYX",)
        description = LayerEntry(
            type_name, self.entry, self.source, inputs, formats, self.options, self.global_size, size
        )
        return f"{self.name}_{family}{_TITLE_JOINT * place}", description


@dataclass(frozen=True)
class OutputRule:
    """Shape inference for a layer, whose output has room for `elements`.

    If it `grows`, the length of its last input says how often to double that. With `elements_a_group`, the output's
    first dimension is the number of work-groups, within the limits of `groups`. The plugin derives a launch size only
    from that shape.
    """

    type: str
    elements: int
    elements_an_item: int = 1
    grows: bool = False
    elements_a_group: int = 0
    groups: tuple[int, int] = (1, 1)
    exact_shape: tuple[int, ...] | None = None

    @property
    def identity(self) -> str:
        return repr(self)

    def outputs(self, node: ov.Node) -> list[tuple[ov.Type, tuple[int, ...]]]:
        last_input, type_ = node.get_input_partial_shape(node.get_input_size() - 1), getattr(ov.Type, self.type)
        if self.grows and last_input.is_dynamic:
            return [(type_, (-1, 1, 1, -1))]
        groups, share = self.layout(expr(2 ** (last_input[3].get_length() - 1) if self.grows else 1))
        return [(type_, self.exact_shape or (groups.constant or 1, 1, 1, share.constant or 1))]

    def layout(self, room: Expr) -> tuple[Expr, Expr]:
        """The output's first and last dimension. Both are rounded up, so the buffer may be larger than needed."""
        elements, (least, most) = room * self.elements, self.groups
        groups = minimum(maximum(ceil_divide(elements, self.elements_a_group or 1), least), most)
        return groups, maximum(ceil_divide(elements, groups * self.elements_an_item), 1)
