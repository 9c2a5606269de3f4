"""Writes Whisper's features of the last 8 s of raw float32 audio at 16 kHz, by the `transformers` library."""

import sys

import numpy as np
from transformers import WhisperFeatureExtractor

audio = np.fromfile(sys.argv[1], dtype=np.float32)
padded = np.pad(audio, (8 * 16_000 - len(audio), 0))
features = WhisperFeatureExtractor(chunk_length=8)(padded, sampling_rate=16_000, do_normalize=True, return_tensors="np")
features.input_features.astype(np.float32).tofile(sys.argv[2])
