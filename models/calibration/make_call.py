"""Writes call.jsonl from the receptionist's trace: a frame a line, with the word that starts there, if any.

usage: make_call.py
"""

import json
from pathlib import Path

from safetensors.numpy import load_file
from sentencepiece import SentencePieceProcessor

ROOT = Path(__file__).parents[2]
UNPRINTED = (0, 3)


def main() -> None:
    trace = load_file(ROOT / "fixtures/traces/receptionist-trace.safetensors")
    tokenizer = SentencePieceProcessor(model_file=str(ROOT / "models/receptionist/tokenizer.model"))
    frames = trace["frames"].tolist()
    words = [""] * len(frames)
    start = 0
    for index, (token, *_) in enumerate(frames):
        if token not in UNPRINTED:
            starts_word = tokenizer.id_to_piece(token).startswith("▁")
            start = index if starts_word else start
            words[start] += tokenizer.decode([token])
    with Path(__file__).with_name("call.jsonl").open("w") as file:
        for word, (_, *agent), caller in zip(words, frames, trace["caller"][1:].tolist(), strict=True):
            print(json.dumps({"word": word, "agent": agent, "caller": caller}, separators=(",", ":")), file=file)


if __name__ == "__main__":
    main()
