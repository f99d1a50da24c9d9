"""Speaks a sentence into a WAV file, with a Piper voice (a 60 MB download).

It needs a GPU, and piper-tts for the phonemes. Its arguments are the sentence and the file.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

import ov_mlir_ext

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def main(text="Compilers turn programs into machine code, and good ones make that code fast.", path="speech.wav"):
    config = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_bytes())
    keys = {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*"}
    voice = ov_mlir_ext.Core().compile_model(hf_hub_download(REPOSITORY, VOICE), "GPU", keys)
    print(execution := ov_mlir_ext.what_runs(voice))
    scales = np.float32([config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")])
    with wave.open(path, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(config["audio"]["sample_rate"])
        for sentence in EspeakPhonemizer().phonemize(config["espeak"]["voice"], text):
            ids = phonemes_to_ids(sentence, config["phoneme_id_map"])
            samples = voice({"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales})[0]
            file.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())
        print(f"wrote {file.getnframes() / file.getframerate():.1f} seconds to {path}")
    return 0 if execution else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
