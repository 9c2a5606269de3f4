"""Records every linear layer of SmolLM2-135M-Instruct with its real inputs, for `examples/quantiser_error.rs`.

usage: record_activations.py OUT.safetensors    (needs torch and transformers)

Matrices that share an input are stacked, as they are in Helium. Each gets its inputs on three unrelated texts from
Python's standard library: one to fit on and one to check the fit, as long as the parts of the bundled call, and one
that the quantiser never sees. As in the call, only the first has its first token, whose massive activations would
otherwise make up most of the error.
"""

import argparse
import difflib
import sys
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = {
    "fit": (topics["objects"], 384),
    "check": (argparse.__doc__, 190),
    "test": (difflib.SequenceMatcher.__doc__, 512),
}
MATRICES = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention out": ["self_attn.o_proj"],
    "gate": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def main() -> None:
    torch.set_grad_enabled(False)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL).float()
    recorded, inputs = {}, {}
    for index, layer in enumerate(model.model.layers):
        for kind, paths in MATRICES.items():
            name, parts = f"{index}.{kind}", [layer.get_submodule(path) for path in paths]
            recorded[f"{name}.weight"] = torch.cat([part.weight for part in parts]).bfloat16()
            parts[0].register_forward_pre_hook(lambda _, given, name=name: inputs.update({name: given[0][0]}))
    for use, (text, length) in TEXTS.items():
        model.model(tokenizer(" ".join(str(text).split()), return_tensors="pt").input_ids[:, :length])
        first = 0 if use == "fit" else 1
        recorded |= {f"{name}.{use}": values[first:].bfloat16() for name, values in inputs.items()}
    save_file(recorded, sys.argv[1])


if __name__ == "__main__":
    main()
