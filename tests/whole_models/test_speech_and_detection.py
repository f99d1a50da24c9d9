"""Models with recurrent layers, or with sizes that depend on data, are resident and agree with the CPU plugin.

They need the dependency group `models`, and SpeechT5 the group `optimum`.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from ov_mlir_ext.api.core import load_model
from ov_mlir_ext.base.difference import relative_error
from support.models import normal
from support.routes import core, launches

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.cpu_plugin]
EXACT = {"INFERENCE_PRECISION_HINT": "f32"}
HELLO = [1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]


@pytest.fixture(autouse=True)
def _strict_on_the_target_that_builds_quickest(monkeypatch):
    monkeypatch.setenv("OV_MLIR_STRICT", "1")
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")


def downloaded(repository, name):
    return pytest.importorskip("huggingface_hub").hf_hub_download(repository, name)


def resident(model, config=EXACT):
    compiled = core().compile_model(model, "GPU", config | {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*"})
    assert {partition.route for partition in ov_mlir_ext.what_runs(compiled).partitions} == {"resident"}
    return compiled


def results_of_both(model, calls):
    """For each call, our results and the CPU plugin's. The kinds of our kernels come last."""
    ours, stock = resident(model), ov.Core().compile_model(model, "CPU", EXACT)
    with launches() as seen:
        pairs = [(ours(inputs).to_tuple(), stock(inputs).to_tuple()) for inputs in calls]
    assert seen
    return pairs, [name for _, name in seen]


def check(model, calls, tolerance=1e-4):
    pairs, kernels = results_of_both(model, calls)
    for actual, expected in (pair for results in pairs for pair in zip(*results, strict=True)):
        assert actual.shape == expected.shape
        assert abs(expected).max() > 0
        assert relative_error(actual, expected) < tolerance
    return kernels


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_network(kind):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    network = getattr(torch.nn, kind)(20, 48, num_layers=2, bidirectional=True, batch_first=True).eval()
    model = ov.convert_model(network, example_input=torch.zeros(2, 5, 20), input=[-1, -1, 20])
    assert check(model, [normal(3, 17, 20), normal(1, 40, 20)]).count("recurrence") == 4


def test_piper():
    """With its noise scaled to nothing, the voice is the same on any device."""
    voice = downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    texts = [np.array([ids]) for ids in (HELLO, HELLO[:-1] + HELLO[1:])]
    check(voice, [[ids, np.array([ids.size]), np.float32([0, 1, 0])] for ids in texts], 1e-3)


def test_kokoro():
    """It feeds a spectrum's phase to its vocoder, and in empty bins that is rounding noise. So both get stock's."""
    model = load_model(core(), downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    inputs = [np.array([[0, 50, 83, 54, 156, 57, 135, 0]]), normal(1, 256) / 10, np.float32([1])]
    phase, spectrum = (
        next(node for node in model.get_ops() if node.get_friendly_name() == f"/decoder/decoder/generator/{name}")
        for name in ("Where_1", "STFT")
    )
    given = ops.parameter(phase.get_output_partial_shape(0), np.float32)
    stocks = ov.Core().compile_model(ov.Model([phase], model.get_parameters()), "CPU", EXACT)(inputs)[0]
    phase.output(0).replace(given.output(0))
    model = ov.Model([*model.get_results(), *map(ops.result, (spectrum, phase))], [*model.get_parameters(), given])
    (((*ours, our_phase), (*expected, _)),), _ = results_of_both(model, [[*inputs, stocks]])
    assert max(map(relative_error, ours, expected)) < 5e-3  # its sines' angles reach 1e5, in f32
    assert np.isfinite(our_phase).all()


def test_mask_r_cnn():
    torch, detection = pytest.importorskip("torch"), pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    limits = {"rpn_pre_nms_top_n_test": 50, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 5}
    network = detection.MaskRCNN(backbone, 3, min_size=128, max_size=128, **limits).eval()
    image = np.random.default_rng(0).random((1, 3, 128, 128), np.float32)

    class Listed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, images):
            return tuple(self.network(images)[0].values())

    check(
        ov.convert_model(Listed().eval(), example_input=torch.from_numpy(image)), [image, image[..., ::-1].copy()], 1e-3
    )


def test_speech_t5(tmp_path):
    intel, torch, transformers = map(pytest.importorskip, ["optimum.intel", "torch", "transformers"])
    torch.manual_seed(0)
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in [("layers", 2), ("ffn_dim", 96)]}
    sizes |= {"hidden_size": 48, "speech_decoder_prenet_units": 32, "speech_decoder_postnet_units": 32}
    config = transformers.SpeechT5Config(speech_decoder_prenet_dropout=0.0, **sizes)
    transformers.SpeechT5ForTextToSpeech(config).save_pretrained(tmp_path / "torch")
    vocoder = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=32, initializer_range=0.1)
    transformers.SpeechT5HifiGan(vocoder).save_pretrained(tmp_path / "vocoder")
    from optimum.exporters.openvino import main_export
    from optimum.intel.openvino import modeling_base

    options = {"library_name": "transformers", "model_kwargs": {"vocoder": str(tmp_path / "vocoder")}}
    main_export(str(tmp_path / "torch"), tmp_path, task="text-to-audio-with-past", **options)
    modeling_base.core.add_extension(ov_mlir_ext.MLIROp)
    ids, speaker, spoken = torch.arange(4, 16)[None], torch.from_numpy(normal(1, 512)), []
    for device, keys in (("CPU", {}), ("GPU", {"GPU_ENABLE_MLIR": True, "MLIR_ROUTE": "resident"})):
        config = EXACT | {"KV_CACHE_PRECISION": "f32"} | keys
        model = intel.OVModelForTextToSpeechSeq2Seq.from_pretrained(tmp_path, device=device, ov_config=config)
        with launches() as seen:
            spoken.append(
                model.generate(input_ids=ids, speaker_embeddings=speaker, minlenratio=1, maxlenratio=2).numpy()
            )
    assert seen
    assert relative_error(spoken[1], spoken[0]) < 1e-3
