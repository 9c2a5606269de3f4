"""Whisper's word errors on what Mimi makes of recorded speech at 10% bursty loss.

usage: word_errors.py WORK [--words N] [--seed N] [--skip N] [TREATMENT ...]

Needs Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-wav, and `cargo build --release --example damage`.
"""

import argparse
import gzip
import re
import subprocess
from pathlib import Path

import numpy as np
import soundfile as sf
import torch
from scipy.signal import resample_poly
from transformers import WhisperForConditionalGeneration, WhisperProcessor

PROMPTS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
WHISPER = "openai/whisper-base"
LINE_FRAME = 640
# Whisper hears 30 s at a time.
PASSAGE_FRAMES = 360
DIGITS = "zero one two three four five six seven eight nine".split()


def words(text: str) -> list[str]:
    text = re.sub(r"\d", lambda digit: f" {DIGITS[int(digit[0])]} ", text.lower())
    return re.findall(r"[a-z']+", text.replace("*", " star ").replace("#", " pound "))


def passages(least_words: int, skipped: int) -> list[tuple[np.ndarray, list[str]]]:
    """Whole sentences in a fixed, shuffled order, so that Whisper cannot guess one from its neighbour."""
    lines = re.findall(r"^([\w-]+): ([^\[\]()<>\n]+)$", gzip.decompress(TRANSCRIPTS.read_bytes()).decode(), re.M)
    prompts = [(PROMPTS / f"{name}.wav", words(text)) for name, text in lines if not re.search(r"\d\d", text)]
    prompts = [(path, said) for path, said in prompts if 5 <= len(said) <= 40 and path.exists()]
    found: list[tuple[np.ndarray, list[str]]] = []
    text: list[str] = []
    audio, room = np.zeros(LINE_FRAME), PASSAGE_FRAMES * LINE_FRAME
    for index in np.random.default_rng(0).permutation(len(prompts)):
        path, said = prompts[index]
        sound = sf.read(path)[0]
        if len(audio) + len(sound) > room - 4 * LINE_FRAME:
            found.append((np.pad(audio, (0, room - len(audio))), text))
            audio, text = np.zeros(LINE_FRAME), []
            if sum(len(said) for _, said in found[skipped:]) >= least_words:
                break
        audio, text = np.r_[audio, sound], text + said
    return found[skipped:]


def transcribe(sounds: list[np.ndarray]) -> list[list[str]]:
    processor, model = (
        WhisperProcessor.from_pretrained(WHISPER),
        WhisperForConditionalGeneration.from_pretrained(WHISPER),
    )
    features = processor(sounds, sampling_rate=16000, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", task="transcribe", max_new_tokens=140)
    return [words(text) for text in processor.batch_decode(tokens, skip_special_tokens=True)]


def edits(said: list[str], heard: list[str]) -> int:
    row = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for column, other in enumerate(heard):
            row.append(min(above[column] + (word != other), above[column + 1] + 1, row[-1] + 1))
    return row[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("treatments", nargs="*", default=["zeros", "concealed"], help="as `damage` names them")
    parser.add_argument("--words", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--skip", type=int, default=0, help="passages to leave out at the start")
    parser.add_argument("--damage", default="target/release/examples/damage")
    options = parser.parse_intermixed_args()
    torch.set_grad_enabled(False)

    sounds, texts = zip(*passages(options.words, options.skip), strict=True)
    options.work.mkdir(parents=True, exist_ok=True)
    paths, total = [options.work / f"{index}.wav" for index in range(len(sounds))], sum(map(len, texts))
    for path, sound in zip(paths, sounds, strict=True):
        sf.write(path, sound, 8000)
    for treatment in options.treatments:
        subprocess.run([options.damage, treatment, str(options.seed), *paths], check=True)
        decoded = [np.fromfile(path.with_suffix(f".{treatment}"), np.float32) for path in paths]
        heard = transcribe([resample_poly(sound, 2, 3) for sound in decoded])
        (options.work / f"{treatment}.txt").write_text("".join(f"{' '.join(passage)}\n" for passage in heard))
        errors = [edits(*pair) for pair in zip(texts, heard, strict=True)]
        print(f"{treatment}: {sum(errors)} errors in {total} words, {sum(errors) / total:.1%}; by passage {errors}")


if __name__ == "__main__":
    main()
