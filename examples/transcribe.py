"""Transcribes up to 30 seconds of speech from each WAV file that is given, with Whisper."""

import sys
from typing import Any

import numpy as np
import scipy.io.wavfile
import scipy.signal
import transformers
import treadle.transformers

RATE = 16_000


def read_sound(path: str) -> np.typing.NDArray[np.float32]:
    """One channel, at Whisper's rate."""
    rate, samples = scipy.io.wavfile.read(path)
    sound = samples.reshape(len(samples), -1).mean(axis=1)
    sound -= sound.mean()
    return np.asarray(scipy.signal.resample_poly(sound / max(np.abs(sound).max(), 1e-9), RATE, rate), np.float32)


def main(paths: list[str], name: str = "openai/whisper-base") -> None:
    processor: Any = transformers.AutoProcessor.from_pretrained(name)
    original = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    model = treadle.transformers.compile(original, precision="int8")
    for path in paths:
        features = processor(read_sound(path), sampling_rate=RATE, return_tensors="pt")
        print(processor.decode(model.generate(**features)[0], skip_special_tokens=True).strip())


if __name__ == "__main__":
    main(sys.argv[1:])
