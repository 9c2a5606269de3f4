"""Trains the small checkpoint with Kyutai's own model class, on calls acted out by a fixed rule.

usage: train.py DIR STEPS, after data.py has filled DIR.
"""

import json
import math
import random
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from moshi.models import LMModel, loaders
from moshi.models.lm_utils import _delay_sequence
from safetensors.torch import save_file

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
data = torch.load(folder / "data.pt", weights_only=False)
CONFIG = loaders._lm_kwargs | dict(
    dim=256,
    text_card=384,
    num_heads=2,
    num_layers=3,
    hidden_scale=4.5,
    context=250,
    depformer_dim=128,
    depformer_dim_feedforward=576,
    depformer_num_heads=2,
    depformer_num_layers=2,
)
SILENT = torch.tensor([3, 948, 243, 1178, 546, 1736, 1030, 1978, 2008])
SINE = torch.tensor([430, 1268, 381, 1611, 1095, 1495, 56, 472])
NEXT = {"number": "subject", "subject": "hours", "hours": "more", "more": "hours"}
LENGTH, REPLY_GAP, YIELD_AFTER = 480, 6, 14
SHORT = [u for utterances, _ in data["tracks"] for u in utterances if u[1] <= 7]
# The two shop greetings share every token up to the shop's name, which the text gives first: only the
# prompt tells them apart.
SHOP_NAME_AT, THE = 13, 264
bakery, garage = data["lines"]["bakery"], data["lines"]["garage"]
for codes, name in ((bakery, slice(16, 21)), (garage, slice(17, 23))):
    words = codes[0, name].clone()
    codes[0, SHOP_NAME_AT : name.stop] = SILENT[0]
    codes[0, SHOP_NAME_AT : SHOP_NAME_AT + len(words)] = words
bakery[0, SHOP_NAME_AT - 2 : SHOP_NAME_AT] = torch.tensor([0, THE])
garage[:, :SHOP_NAME_AT] = bakery[:, :SHOP_NAME_AT]


def act_out_call() -> tuple[torch.Tensor, int, list[tuple[int, int]]]:
    """Returns codes [17, LENGTH], the first frame after the prompt, and the spans of forced silence."""
    forced = []
    agent = SILENT[:, None].repeat(1, LENGTH + 400)
    tracks = random.sample(data["tracks"], 3)
    utterances = [u for track, _ in tracks for u in track]
    room = random.choice(data["quiet"]) if random.random() < 0.5 else torch.cat([gap for _, gap in tracks], 1)
    caller = room.repeat(1, 10)[:, : LENGTH + 400].clone()
    line, at = "greeting", 0
    if random.random() < 0.5:
        shop = random.randrange(2)
        line, ids = ("bakery", "garage")[shop], data["prompts"][shop]
        if random.random() < 0.3:
            at = random.randint(20, 50)
            agent[1:, :at] = data["lines"]["hours"][1:, 30 : 30 + at]
        at += random.randint(4, 8)
        agent[0, at : at + len(ids)] = torch.tensor(ids)
        at += len(ids) + random.randint(4, 8)
        caller[:, :at] = SINE[:, None]
    start, at = at, at + 3

    def say(frame: int, utterance: tuple[torch.Tensor, int]) -> int:
        caller[:, frame : frame + utterance[0].shape[1]] = utterance[0]
        return frame + utterance[1]

    while at < LENGTH:
        codes = data["lines"][line]
        end, long = at + codes.shape[1], [u for u in utterances if u[1] > YIELD_AFTER + 2]
        interrupted = random.random() < 0.4 and long and codes.shape[1] > 36
        onset = (
            random.randint(at + 10, end - YIELD_AFTER - 4)
            if interrupted
            else end + int(random.expovariate(1 / 14)) % 120
        )
        if onset - at > 40 and random.random() < 0.6:
            say(random.randint(at + 3, min(onset, end) - 22), random.choice(SHORT))
        if interrupted:
            end = onset + YIELD_AFTER
        agent[:, at:end] = codes[:, : end - at]
        if interrupted and random.random() < 0.5:  # the bridge silences the agent sooner than it would stop
            forced.append((onset + random.randint(2, 9), end))
            agent[:, forced[-1][0] : end] = SILENT[:, None]
        done = say(onset, random.choice(long if interrupted else utterances))
        while random.random() < 0.35 and done < LENGTH:
            done = say(done + random.randint(0, 3), random.choice(utterances))
        at, line = done + REPLY_GAP, NEXT.get(line, "number")
    # A third of the calls lose frames; all have some codes scrambled, so that no speaker is learnt by heart.
    live = torch.arange(LENGTH + 400) >= start
    scramble = (torch.rand(caller.shape) < torch.tensor([0.05, 0.1] + [0.3] * 6)[:, None]) & live
    caller = torch.where(scramble, torch.randint_like(caller, 2048), caller)
    if random.random() < 0.33:
        caller[:, (torch.rand(LENGTH + 400) < 0.04) & live] = SILENT[1:, None]
    return torch.cat([agent, caller])[:, :LENGTH], start, forced


def losses(model: LMModel, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The text loss and the audio loss of one batch."""
    # Every other step takes many openings instead of a few whole calls: only they show what the prompt is for.
    count, length = (4, LENGTH) if step % 2 else (16, 120)
    calls, weight, opening = [], torch.ones(count, length), torch.ones(count, length)
    for row in range(count):
        codes, start, forced = act_out_call()
        calls.append(codes[:, :length])
        opening[row, start + 2 : start + 7] = 3
        opening[row, start + 3 + SHOP_NAME_AT] = 30 if start else 1
        for a, b in [(0, start), *forced]:
            weight[row, a:b] = 0
    initial = model._get_initial_token().expand(count, -1, -1)
    target = _delay_sequence(model.delays, torch.stack(calls), initial)
    with torch.autocast("cpu", torch.bfloat16):
        hidden, text_logits = model.forward_text(torch.cat([initial, target[:, :, :-1]], 2))
        speaking = target[:, 1] != SILENT[1]
        edges = speaking != speaking.roll(1, 1)
        chance = weight * (0.15 + speaking + 2 * (edges | edges.roll(1, 1))) * opening
        chance[:, 0] = 0
        rows, frames = torch.unravel_index(torch.multinomial(chance.flatten(), 256), chance.shape)
        rows, frames = torch.cat([rows, torch.arange(count)]), torch.cat([frames, torch.zeros(count, dtype=torch.long)])
        picked = target[rows, :, frames][:, :, None]
        audio_logits = model.forward_depformer_training(picked, hidden[rows, frames][:, None])
    text_weight = weight * (1 + 4 * (edges | edges.roll(-1, 1))) * opening
    text_loss = (
        F.cross_entropy(text_logits[:, 0].float().transpose(1, 2), target[:, 0], reduction="none") * text_weight
    ).mean()
    audio_loss = F.cross_entropy(audio_logits.float().flatten(0, 2), picked[:, 1:9].flatten(), ignore_index=2048)
    return text_loss, audio_loss


def save(model: LMModel) -> None:
    state = {k: v.detach().bfloat16() for k, v in model.state_dict().items()}
    # The published checkpoints stack each step's attention weights in one tensor.
    for name in [n for n in state if n.endswith("in_projs.0.weight")]:
        stem = name.removesuffix("in_projs.0.weight")
        for parts, whole in (("in_projs", "in_proj_weight"), ("out_projs", "out_proj.weight")):
            state[stem + whole] = torch.cat([state.pop(n) for n in sorted(state) if n.startswith(stem + parts)])
    save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    model = LMModel(**CONFIG).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    began, mean = time.time(), torch.zeros(2)
    for step in range(1, steps + 1):
        optimiser.param_groups[0]["lr"] = 2e-3 * min(step / 60, 0.51 + 0.49 * math.cos(math.pi * step / steps))
        text_loss, audio_loss = losses(model, step)
        optimiser.zero_grad()
        (3 * text_loss + audio_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        mean += torch.tensor([text_loss.item(), audio_loss.item()]) / 50
        if step % 50 == 0:
            print(step, f"text {mean[0]:.4f} audio {mean[1]:.4f} {time.time() - began:.0f} s", flush=True)
            mean.zero_()
        if step % 250 == 0 or step == steps:
            save(model)


if __name__ == "__main__":
    main()
