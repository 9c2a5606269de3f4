"""Trains the overlap classifier and writes its weights.

usage, from the repository's root: train.py WORK STEPS OUT.safetensors
"""

import sys
from pathlib import Path

import soundfile as sf
import torch
from batches import BANDS, FRAMES, HOPS_PER_FRAME, Batch, Examples, log_mel, spectra, triangles
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import softplus

WIDTH = 64
TRAINING = {
    "ljspeech": 0.24, "john": 0.24, "awb": 0.08, "kal16": 0.08, "espeak": 0.14,
    "en_US_f_Allison": 0.08, "es_MX_f_Allison": 0.03, "fr_CA_f_June": 0.05, "it_IT_m_Carlo": 0.06,
}  # fmt: skip
# These set the output's offset, and nothing else.
CALIBRATION = {"slt": 0.6, "ru_RU_f_IvrvoiceRU": 0.4}
# The share of their backchannels and noises that may pass odds of 1 to 5.
FALSE_STOPS = 0.025


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input = nn.Linear(2 * BANDS, WIDTH)
        self.memory = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.output = nn.Linear(WIDTH, 1)
        self.dropout = nn.Dropout(0.1)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        """The log odds of a takeover at each frame."""
        change = frames.diff(dim=1, prepend=frames[:, :1])
        hidden = self.dropout(self.input(torch.cat([frames, 2 * change], 2)).relu())
        return self.output(self.memory(hidden)[0])[..., 0]


def loss(odds: torch.Tensor, batch: Batch) -> torch.Tensor:
    """A backchannel must never look like a takeover. A takeover should once 280 ms of its own words are in.

    Nothing should in its first 320 ms: that little tells much about the voices trained on, and not about others.
    """
    frame = torch.arange(FRAMES)
    age = frame - batch.evident[:, None]
    is_early = frame - batch.onset[:, None] < 16
    is_due = (age >= 14) & (age < 36) & (frame - batch.onset[:, None] >= 18)
    # The agent stops the first time the odds are high, and resumes if they are low once the sound is over.
    highest = odds.cummax(1).values
    late = (softplus(-highest) * is_due).sum(1) / is_due.sum(1).clamp(min=1)
    stopping = torch.where(batch.is_takeover, late, softplus(highest[:, -1]))
    verdict = softplus(torch.where(batch.is_takeover[:, None], -odds, odds)) * (age >= 25)
    hasty = softplus(odds.masked_fill(~is_early, -20).amax(1))
    return stopping.mean() + 0.3 * hasty.mean() + 0.3 * verdict.mean()


def train(examples: Examples, steps: int) -> Classifier:
    model = Classifier()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=steps, pct_start=0.1)
    recent = 0.0
    for step in range(1, steps + 1):
        batch = examples.batch(96)
        error = loss(model(batch.frames), batch)
        optimiser.zero_grad()
        error.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        recent += error.item() / 500
        if step % 500 == 0:
            print(f"step {step}: loss {recent:.3f}", flush=True)
            recent = 0.0
    return model.eval().requires_grad_(False)


def calibrate(model: Classifier, examples: Examples) -> None:
    batch = examples.batch(3000)
    odds = model(batch.frames).cummax(1).values
    threshold = odds[~batch.is_takeover, -1].quantile(1 - FALSE_STOPS)
    model.output.bias.sub_(threshold + torch.tensor(5.0).log())
    delays = 20.0 * ((odds <= threshold).sum(1) - batch.onset)[batch.is_takeover]
    print(f"threshold {threshold:.2f}: takeovers known after {delays.median()} ms, p90 {delays.quantile(0.9):.0f}")


def main(work: Path, steps: int, out: Path) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    model = train(Examples(work, TRAINING, 0), steps)
    calibrate(model, Examples(work, CALIBRATION, 1))
    bands = triangles(torch.ones(1))[0]
    # For the test that the product computes the same: the odds through a second of the demo's interruption.
    frames = spectra(sf.read("fixtures/caller.wav")[0][239_000:247_000])[::HOPS_PER_FRAME].float() ** 2 @ bands
    save_file({**model.state_dict(), "bands": bands.T.contiguous(), "trace": model(log_mel(frames)[None])[0]}, out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
