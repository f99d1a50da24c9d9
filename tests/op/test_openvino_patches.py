from support import processes

ATTRIBUTES = """
import openvino
def attributes():
    classes = {name: x for name, x in vars(openvino).items() if isinstance(x, type)}
    found = {f"{name}.{key}": x for name, class_ in classes.items() for key, x in vars(class_).items()}
    return found | {name: x for name, x in vars(openvino).items() if callable(x)}
stock = attributes()
"""


def test_the_import_changes_only_what_the_patches_file_lists():
    code = "print(*sorted(name for name, x in attributes().items() if x is not stock.get(name)))"
    changed = processes.output_of(processes.start(code, before=ATTRIBUTES)).split()
    assert changed == ["Core.add_extension", "OpExtension.__init__", "RemoteTensor.__init__"]
