"""A converted language model keeps its KV caches on the device, also under a Core that knows only the op."""

from pathlib import Path

import numpy as np
import openvino as ov
import pytest
from click.testing import CliRunner

import ov_mlir_ext
from ov_mlir_ext.cli import main
from ov_mlir_ext.engine import conversations
from support.language import Conversation, tiny_llama
from support.routes import EVALUATE, QUICK_RESIDENT, core, launches, needs_cpu_plugin

pytestmark = needs_cpu_plugin
MODEL, WEIGHTS = tiny_llama()


def converted(folder, *flags):
    ov.save_model(MODEL, folder / "model.xml", compress_to_fp16=False)
    arguments = ["convert", str(folder / "model.xml"), "--patterns", "*", "-o", str(folder / "out.xml"), *flags]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folder / "out.xml"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("kept"))


@pytest.fixture(scope="module")
def compiled(path):
    return core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


class Session:
    route = EVALUATE

    def __init__(self, compiled):
        self.request = compiled.create_infer_request()

    def __call__(self, *arrays):
        with launches() as seen:
            results = self.request.infer(list(arrays)).to_tuple()
        assert seen
        return results


def talk(compiled, padding=(0,)):
    return Conversation(Session(compiled), WEIGHTS, padding)


def trim(conversation, length):
    (state,) = conversation.session.request.query_state()
    state.state, conversation.tokens = (
        ov.Tensor(state.state.data[:, :, :length].copy()),
        conversation.tokens[:, :length],
    )


def test_beams_trimming_and_a_second_request(compiled):
    first, second = talk(compiled, (0, 2)), talk(compiled)
    (
        first.add(5),
        second.add(3),
        first.add(1, [1, 1, 0]),
        first.add(1, [2, 0, 1]),
        second.add(1),
        first.add(1, [1, 1, 2]),
    )
    assert [list(state.state.shape) for state in first.session.request.query_state()] == [[3, 1, 8, 1]]
    trim(first, 6)
    first.add(2, [2, 1, 0]), first.add(1, [1, 0, 0])
    Conversation(second.session, WEIGHTS, (0,)).add(2)


@pytest.mark.parametrize("kept", [[4, 5, 6, 7, 8, 9], [0, 1, 6, 7, 8, 9], [3, 2, 2]], ids=str)
def test_any_positions_can_be_kept(compiled, kept):
    exact, results = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}, []

    def step(request, start, end):
        places = np.arange(start, end)[None]
        return request.infer([places + 3, np.ones((1, end), np.int64), places, np.zeros(1, np.int32)])[0]

    for model in (compiled, ov.Core().compile_model(MODEL, "CPU", exact)):
        step(request := model.create_infer_request(), 0, 10)
        for state in request.query_state():
            state.state = ov.Tensor(np.ascontiguousarray(state.state.data[:, :, kept]))
        results.append([step(request, n, n + 1) for n in (len(kept), len(kept) + 1)])
    EVALUATE.check(*map(np.array, results))


def test_a_cache_that_is_gone_raises(compiled, monkeypatch):
    first, copy = talk(compiled), talk(compiled)
    first.add(3)
    copy.session.request.query_state()[0].state, copy.tokens = (
        first.session.request.query_state()[0].state,
        first.tokens,
    )
    first.add(1), copy.add(2)
    with pytest.raises(RuntimeError, match="no longer on the device"):
        first.add(1)
    monkeypatch.setattr(conversations, "_SHARE_OF_MEMORY", 0)
    talk(compiled).add(1), talk(compiled).add(1)
    with pytest.raises(RuntimeError, match="no longer on the device"):
        copy.add(1)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("route", [QUICK_RESIDENT], indirect=True)
def test_on_a_gpu_it_is_resident_with_the_original_states(route, path):
    conversation = talk(core().compile_model(path, "GPU"), (0, 1))
    conversation.add(4), conversation.add(1, [1, 0])
    assert {state.name for state in conversation.session.request.query_state()} == {
        variable.get_info().variable_id for variable in MODEL.get_variables()
    }
    with pytest.raises(ov_mlir_ext.ConfigError, match="--route plugin"):
        core().compile_model(path, "GPU", {"MLIR_ROUTE": "plugin"})


def test_the_flags(tmp_path):
    model = core().read_model(converted(tmp_path, "--route", "plugin", "--last-token"))
    assert len(model.get_sinks()) == len(MODEL.get_sinks())
    assert model.output(0).get_partial_shape()[1] == ov.Dimension(1)


@pytest.mark.parametrize(("old", "new"), [("inputs&quot;: [", "inputs&quot;: [0, "), ("]]}", "9999]]}")])
def test_damaged_options_are_refused(path, old, new):
    text = path.read_text()
    assert old in text
    with pytest.raises((ov_mlir_ext.CompileError, RuntimeError), match="don't fit its function"):
        core().read_model(text.replace(old, new, 1).encode(), np.fromfile(path.with_suffix(".bin"), np.uint8).tobytes())


def test_a_file_of_format_2_still_gives_its_results():
    """It stands for what users have stored. Never regenerate it."""
    stored = Path(__file__).parents[1] / "stored" / "format-2.xml"
    session = Session(core().compile_model(stored, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}))
    tokens, logits = np.load(stored.with_suffix(".npz")).values()
    for start, end in ((0, 4), (4, 5)):
        inputs = tokens[:, start:end], np.ones((1, end), np.int64), np.arange(start, end)[None], np.zeros(1, np.int32)
        EVALUATE.check(session(*inputs)[0], logits[:, start:end])
