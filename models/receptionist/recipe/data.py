"""Material for the small trained checkpoint: the agent's lines and caller speech, as Mimi codes.

usage: PYTHONPATH=scripts/trace data.py SOUNDS OUT, where SOUNDS holds Debian's asterisk-core-sounds-*-wav voices.
"""

import audioop
import glob
import io
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import sentencepiece
import soundfile as sf
import torch
from huggingface_hub import hf_hub_download
from mimi_reference import FRAME, load_mimi
from piper import PiperVoice
from scipy.signal import lfilter, resample_poly

Voice = Callable[[str], list[np.ndarray]]
# Codes, and how many of their frames are speech.
Utterance = tuple[torch.Tensor, int]

torch.set_grad_enabled(False)
torch.set_num_threads(1)
PAD, WORD_START = 3, 0
ASK_NAME = "I can take a message. May I have your name, please?"
LINES = {
    "greeting": f"Thank you for calling. {ASK_NAME}",
    "bakery": f"Thank you for calling the bakery. {ASK_NAME}",
    "garage": f"Thank you for calling the garage. {ASK_NAME}",
    "number": "Thanks. What is the best number to reach you on?",
    "subject": "Got it. And what is your call about?",
    "hours": "I will pass that on. We are open from nine in the morning until six in the evening, Monday to Friday, "
    "and somebody will call you back before the end of the next working day. Is there anything else?",
    "more": "Of course. Please go ahead.",
}
PROMPTS = [f"<system> You work for the {shop}. <system>" for shop in ("bakery", "garage")]
CALLER_LINES = [
    "Mm-hm.",
    "Yeah.",
    "Okay.",
    "Right.",
    "Uh-huh.",
    "Sure.",
    "No.",
    "Wait a moment, that is not right.",
    "My name is Sam Carter.",
    "I would like to ask about my order from last week.",
    "It is five five five, zero one four two.",
    "Sorry, could you tell me when you close?",
    "Well, I was hoping that somebody could look at it today.",
]
NOISE_DB = [None, -75, -65, -58, -50, -45]
rng, mimi = np.random.default_rng(0), load_mimi()


def encode(pcm: np.ndarray) -> torch.Tensor:
    return mimi.encode(torch.tensor(pcm[: len(pcm) // FRAME * FRAME], dtype=torch.float32)[None, None])[0]


def voice(path: str) -> Voice:
    hf_hub_download("rhasspy/piper-voices", path + ".onnx.json")
    piper = PiperVoice.load(hf_hub_download("rhasspy/piper-voices", path + ".onnx"))
    return lambda text: [resample_poly(c.audio_float_array, 160, 147) for c in piper.synthesize(text)]


def train_tokenizer(out: Path) -> sentencepiece.SentencePieceProcessor:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([f"{w} {w}" for line in [*LINES.values(), *PROMPTS] for w in line.split()] * 5),
        model_writer=model,
        vocab_size=384,
        hard_vocab_limit=False,
        byte_fallback=True,
        split_digits=True,
        pad_id=PAD,
        character_coverage=1.0,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (out / "tokenizer_spm_32k_3.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def agent_line(speak: Voice, tokenizer: sentencepiece.SentencePieceProcessor, text: str) -> torch.Tensor:
    """Text row over audio rows; words are spread over each sentence by their length."""
    pcm, starts = np.zeros(FRAME * 5), []
    sentences = text.replace(". ", ".|").split("|")
    for sentence, audio in zip(sentences, speak(text), strict=True):
        words = sentence.split()
        share = np.cumsum([0] + [len(w) + 1 for w in words])
        starts += [
            (w, int((len(pcm) + 0.92 * len(audio) * s / share[-1]) / FRAME))
            for w, s in zip(words, share[:-1], strict=True)
        ]
        pcm = np.concatenate([pcm, 0.45 * audio, np.zeros(FRAME)])
    codes = encode(np.concatenate([pcm, np.zeros(FRAME)]))
    row, free = torch.full((codes.shape[1],), PAD), 0
    for word, at in starts:
        at, ids = max(at, free), tokenizer.encode(word)
        if row[at - 1] == PAD:
            row[at - 1] = WORD_START
        row[at : at + len(ids)], free = torch.tensor(ids), at + len(ids)
    return torch.cat([row[None], codes])[:, 4:]


def phone_line(clean: np.ndarray, noise_db: float | None) -> np.ndarray:
    noise = lfilter([1], [1, -rng.uniform(0, 0.95)], rng.normal(size=len(clean)))
    pcm = clean + (0 if noise_db is None else noise / noise.std() * 10 ** (noise_db / 20))
    raw = (np.clip(pcm, -1, 1) * 32767).astype("int16").tobytes()
    return resample_poly(np.frombuffer(audioop.ulaw2lin(audioop.lin2ulaw(raw, 2), 2), "int16") / 32768, 3, 1)


def caller_track(clips: list[np.ndarray], noise_db: float | None) -> tuple[list[Utterance], torch.Tensor]:
    """About 24 s of utterances and gaps; returns the utterances (7 quiet frames after each) and the gaps."""
    clean, spans, level = np.zeros(640 * 10), [], rng.uniform(-34, -14)
    tilt = rng.uniform(-0.5, 0.7)
    while len(clean) < 8000 * 22:
        clip = lfilter([1, -tilt], [1], resample_poly(clips[rng.integers(len(clips))], int(rng.integers(17, 27)), 20))
        loud = np.flatnonzero(np.abs(clip) > 0.04 * np.abs(clip).max())
        clip = clip[loud[0] : loud[-1]][: 8000 * 5]
        start = len(clean) // 640
        clean = np.concatenate([clean, clip / clip.std() * 10 ** (level / 20)])
        spans.append((start, -(-len(clean) // 640)))
        clean = np.concatenate([clean, np.zeros(int(rng.integers(640 * 9, 640 * 13)))])
    codes = encode(phone_line(np.concatenate([clean, np.zeros(640 * 30)]), noise_db))
    return [(codes[:, a : b + 7], b - a) for a, b in spans], codes[:, -36:]


def main(sounds: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    tokenizer = train_tokenizer(out)
    speak = voice("en/en_US/ljspeech/medium/en_US-ljspeech-medium")
    lines = {name: agent_line(speak, tokenizer, text) for name, text in LINES.items()}
    print(tokenizer.vocab_size(), {k: v.shape[1] for k, v in lines.items()}, flush=True)
    speakers = [
        [
            sf.read(f)[0]
            for f in sorted(glob.glob(f"{d}/**/*.wav", recursive=True))
            if not any(w in f for w in ("silence", "beep", "tone", "monkeys"))
        ]
        for d in sorted(sounds.iterdir())
    ]
    john = voice("en/en_US/john/medium/en_US-john-medium")
    speakers.append([resample_poly(np.concatenate(john(s)), 1, 3) for s in CALLER_LINES * 3])
    tracks = [caller_track(speakers[i % len(speakers)], rng.choice(np.array(NOISE_DB))) for i in range(84)]
    quiet = [encode(phone_line(np.zeros(640 * 300), db)) for db in NOISE_DB]
    torch.save(
        {"lines": lines, "tracks": tracks, "quiet": quiet, "prompts": [tokenizer.encode(p) for p in PROMPTS]},
        out / "data.pt",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
