"""A custom op as a user writes one."""

import numpy as np
import openvino as ov


class Twice(ov.Op):
    def __init__(self, inputs=None):
        super().__init__(self, inputs)

    def validate_and_infer_types(self):
        self.set_output_type(0, self.get_input_element_type(0), self.get_input_partial_shape(0))

    def clone_with_new_inputs(self, inputs):
        return Twice(inputs)

    def visit_attributes(self, visitor):
        return True

    def has_evaluate(self):
        return True

    def evaluate(self, outputs, inputs):
        outputs[0].shape = inputs[0].shape
        outputs[0].data[...] = 2 * inputs[0].data
        return True


def with_twice_after(output):
    """Puts the op behind this tensor, and halves its result again."""
    readers, same = output.get_target_inputs(), Twice([output]) * np.array(0.5, output.get_element_type().to_dtype())
    for reader in readers:
        reader.replace_source_output(same.output(0))
