"""Makes the trained checkpoint compress well and gives it the published folder layout.

usage: export.py TRAINED_DIR OUT_DIR
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]  # made at import time


def main(source: Path, out: Path) -> None:
    config, state = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    spoken = torch.cat(list(torch.load(source / "data.pt", weights_only=False)["lines"].values()), 1)[1:]
    for book, silence in enumerate([948, 243, 1178, 546, 1736, 1030, 1978, 2008]):
        unused = torch.ones(2049, dtype=torch.bool)
        unused[[*spoken[book].tolist(), silence, 2048]] = False
        for name in (f"emb.{book}.weight", f"depformer_emb.{book}.weight"):
            if name in state:
                state[name][unused] = 0
        head = state[f"linears.{book}.weight"]
        head[unused[:2048]] = head[unused[:2048]].mean(0)
    for name, weight in state.items():
        if "alpha" not in name:  # keep 3 of the 7 mantissa bits
            state[name] = ((weight.view(torch.int16) + 8) & ~15).view(torch.bfloat16)
    out.mkdir(parents=True, exist_ok=True)
    save_file(state, out / "model.safetensors")
    (out / "config.json").write_text(
        json.dumps({"model_type": "personaplex", "tokenizer_name": "tokenizer.model"} | config, indent=2) + "\n"
    )
    tokenizer = ModelProto.FromString((source / "tokenizer_spm_32k_3.model").read_bytes())
    while len(tokenizer.pieces) < config["text_card"]:
        tokenizer.pieces.add(piece=f"<unused{len(tokenizer.pieces)}>", type=tokenizer.SentencePiece.UNUSED)
    (out / "tokenizer.model").write_bytes(tokenizer.SerializeToString())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
