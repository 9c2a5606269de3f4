"""Prints what Whisper hears on the agent's side (the right channel) of a call's recording."""

import sys

import soundfile  # type: ignore
from scipy.signal import resample_poly  # type: ignore
from transformers import WhisperForConditionalGeneration, WhisperProcessor  # type: ignore

MODEL = "openai/whisper-base"
RATE = 16_000
# Whisper takes 30 s at most. The demo's agent is silent at 22 s, so no word is cut.
PIECE_SECONDS = 22


def main(path: str) -> None:
    both, rate = soundfile.read(path, dtype="float32")
    agent = resample_poly(both[:, 1], RATE, rate)
    processor = WhisperProcessor.from_pretrained(MODEL)
    model = WhisperForConditionalGeneration.from_pretrained(MODEL)
    for start in range(0, len(agent), PIECE_SECONDS * RATE):
        features = processor(agent[start : start + PIECE_SECONDS * RATE], sampling_rate=RATE, return_tensors="pt")
        tokens = model.generate(features.input_features, language="en", task="transcribe")
        print(processor.batch_decode(tokens, skip_special_tokens=True)[0])


if __name__ == "__main__":
    main(sys.argv[1])
