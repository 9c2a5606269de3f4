"""Writes a checkpoint of random weights, to trace with make_trace.py and to load with `moshi-bridge check`.

The names and shapes come from Kyutai's own model class, so they owe nothing to our reader.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from moshi.models import LMModel, loaders

State = dict[str, torch.Tensor]
TOKENIZER = Path(__file__).parents[2] / "models/receptionist/tokenizer.model"

# What each shape changes in the 7B's configuration. "small" has a vocabulary and hidden widths that need padding, the
# other head width in each transformer, a short window, and PersonaPlex's 16 depth steps.
SHAPES: dict[str, dict[str, Any]] = {
    "small": {
        "dim": 192,
        "num_heads": 3,
        "num_layers": 2,
        "hidden_scale": 3.3,
        "text_card": 1001,
        "context": 37,
        "max_period": 50000,
        "dep_q": 16,
        "depformer_dim": 128,
        "depformer_num_heads": 1,
        "depformer_num_layers": 3,
        "depformer_dim_feedforward": 300,
    },
    "wide": {"num_layers": 2},
    "7b": {},
}


def random_tensor(name: str, shape: torch.Size) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=torch.bfloat16)
    if name.endswith("alpha"):
        return tensor.uniform_(0.5, 1.5)
    return tensor.normal_(std=0.3 if "emb" in name else shape[1] ** -0.5)


def stack_steps(state: State) -> None:
    """The published checkpoints hold all steps' attention weights in one tensor."""
    for stem in [name.removesuffix("in_projs.0.weight") for name in state if name.endswith("in_projs.0.weight")]:
        for parts, whole in (("in_projs", "in_proj_weight"), ("out_projs", "out_proj.weight")):
            state[stem + whole] = torch.cat([state.pop(name) for name in list(state) if name.startswith(stem + parts)])


def write_random(shapes: State, path: Path) -> None:
    """Writes a safetensors file one tensor at a time, since the library would hold all 15 GB in memory."""
    entries, end = {}, 0
    for name, tensor in sorted(shapes.items()):
        start, end = end, end + 2 * tensor.numel()
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in entries:
            file.write(random_tensor(name, shapes[name].shape).view(torch.int16).numpy().data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES, help="wide is two layers at the 7B's widths")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fine-tuned", action="store_true", help="name the attention weights as today's `moshi` does")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = SHAPES[arguments.shape]
    model = LMModel(device="meta", **(loaders._lm_kwargs | config))
    state = dict(model.state_dict())
    if not arguments.fine_tuned:
        stack_steps(state)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    write_random(state, arguments.folder / loaders.MOSHI_NAME)
    shutil.copy(TOKENIZER, arguments.folder / loaders.TEXT_TOKENIZER_NAME)
    if config:
        (arguments.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    print(f"{len(state)} tensors, {(arguments.folder / loaders.MOSHI_NAME).stat().st_size} bytes")


if __name__ == "__main__":
    main()
