"""Sounds that no speech synthesiser makes, and the telephone line that everything goes through."""

import io

import numpy as np
import soundfile as sf
from scipy.signal import butter, lfilter, resample_poly
from voices import RATE

LINE_RATE = 8000
Rng = np.random.Generator


def at_level(samples: np.ndarray, level: float) -> np.ndarray:
    """Scaled to an RMS level in dBFS."""
    return samples * 10 ** (level / 20) / np.sqrt(np.mean(samples**2) + 1e-20)


def _resonate(source: np.ndarray, formants: list[float], widths: list[float]) -> np.ndarray:
    for hertz, width in zip(formants, widths, strict=True):
        radius = np.exp(-np.pi * width / RATE)
        source = lfilter([1], [1, -2 * radius * np.cos(2 * np.pi * hertz / RATE), radius**2], source)
    return at_level(source, 0)


def _glottis(pitch: np.ndarray, rng: Rng) -> np.ndarray:
    jitter = np.repeat(rng.normal(1, rng.uniform(0.003, 0.04), len(pitch) // 80 + 1), 80)[: len(pitch)]
    pulses = np.diff(np.floor(np.cumsum(pitch * jitter / RATE)), prepend=0) - pitch / RATE
    return at_level(lfilter([1], [1, -rng.uniform(0.85, 0.97)], pulses), 0)


def hum(rng: Rng) -> np.ndarray:
    """One of "mm", "mm-hm", "uh", "uh-huh" and "um-hum", from a source and a filter."""
    is_double = rng.random() < 0.75
    time = np.linspace(0, 1, int(RATE * (rng.uniform(0.3, 0.7) if is_double else rng.uniform(0.15, 0.6))))
    middle, half = rng.uniform(0.35, 0.55), rng.uniform(0.04, 0.14)
    knots = [0, rng.uniform(0.03, 0.12), middle - half - 0.06, middle - half / 2, middle + half / 2]
    knots += [middle + half + 0.05, rng.uniform(0.76, 0.93), 1]
    dip = rng.uniform(0, 0.35) if is_double else 0.9
    voicing = np.interp(time, knots, [0, *rng.uniform(0.4, 1, 2), dip, dip, *rng.uniform(0.5, 1, 2), 0])
    breath = np.interp(time, knots, [0, 0.1, 0.1, 1 - dip, 1 - dip, 0.2, 0.1, 0]) * rng.uniform(0.02, 0.4)
    tune = np.interp(time, [0, middle - half, middle + half, 1], rng.normal([0, -0.05, 0.12, 0.2], 0.13))
    source = _glottis(rng.uniform(85, 250) * np.exp(tune), rng) * voicing + rng.normal(size=len(time)) * breath
    size = rng.uniform(0.88, 1.2)
    nasal = _resonate(
        source, list(size * rng.normal([260, 1150, 2200, 3100], [30, 150, 200, 200])), [70, *rng.uniform(120, 500, 3)]
    )
    vowel = _resonate(
        source, list(size * rng.normal([640, 1250, 2500, 3400], [60, 120, 150, 150])), list(rng.uniform(70, 250, 4))
    )
    mouths = np.array([[0] * 8, [0] * 8, [1] * 8, [1, 1, 0, 0, 0.5, 1, 0, 0], [1, 1, 0, 0, 0, 0, 0, 0]])
    opening = np.interp(time, knots, mouths[rng.integers(5)])
    return nasal * (1 - opening) * 0.6 + vowel * opening


def cough(rng: Rng) -> np.ndarray:
    """One to three coughs: a blast of noise, a breathy stretch, and often a voiced end."""
    formants = list(rng.normal([550, 1450, 2500, 3500], [130, 250, 250, 200]))
    bout = []
    for _ in range(rng.integers(1, 4)):
        time = np.arange(int(RATE * rng.uniform(0.18, 0.45))) / RATE
        blast = np.minimum(time / 0.008, 1) * (np.exp(-time / rng.uniform(0.03, 0.12)) + rng.uniform(0, 0.2))
        ending = np.exp(-(((time / time[-1] - rng.uniform(0.3, 0.8)) / 0.18) ** 2)) * rng.uniform(-0.2, 0.7)
        voice = _glottis(rng.uniform(130, 380) * (1 - time), rng) * np.maximum(ending, 0)
        sound = _resonate(rng.normal(size=len(time)) * blast + voice * 0.4, formants, list(rng.uniform(120, 700, 4)))
        bout += [sound * np.minimum((time[-1] - time) / 0.04, 1), np.zeros(int(RATE * rng.uniform(0.02, 0.15)))]
    return np.concatenate(bout[:-1])


def breath(rng: Rng) -> np.ndarray:
    length = int(RATE * rng.uniform(0.08, 0.35))
    formants = list(rng.normal([650, 1550, 2550], 200))
    return _resonate(rng.normal(size=length), formants, list(rng.uniform(200, 800, 3))) * np.hanning(length)


def keys(rng: Rng) -> np.ndarray:
    """Key tones, tapped or held."""
    presses = []
    for _ in range(rng.integers(1, 7)):
        time = np.arange(int(RATE * np.exp(rng.uniform(np.log(0.05), np.log(1.2))))) / RATE
        pair = rng.choice([697, 770, 852, 941]), rng.choice([1209, 1336, 1477])
        presses += [np.sin(2 * np.pi * np.outer(pair, time)).sum(0), np.zeros(int(RATE * rng.uniform(0.04, 0.25)))]
    return np.concatenate(presses[:-1])


def noise(samples: int, rng: Rng) -> np.ndarray:
    """At the line's rate and 0 dBFS: from hiss to a car's rumble, sometimes with an engine or the mains."""
    time = np.arange(samples) / LINE_RATE
    rumble = at_level(lfilter([1], [1, -(1 - 10 ** rng.uniform(-2, 0))], rng.normal(size=samples)), 0)
    drone = np.sin(2 * np.pi * np.outer(rng.uniform(30, 120) * np.arange(1, 9), time)).T @ rng.random(8) ** 3
    sway = 1 + rng.uniform(0, 0.4) * np.sin(2 * np.pi * rng.uniform(0.2, 3) * time)
    return at_level((rumble + drone * (rng.random() < 0.3)) * sway, 0)


def through_codec(samples: np.ndarray, codec: str) -> np.ndarray:
    file = io.BytesIO()
    sf.write(file, np.clip(samples, -1, 1), LINE_RATE, codec, format="WAV")
    file.seek(0)
    return sf.read(file)[0][: len(samples)]


def telephone(clip: np.ndarray, size: float, rng: Rng) -> np.ndarray:
    """The clip from a speaker `size` times as large, through a room, a handset and sometimes GSM, at -22 dBFS."""
    samples = resample_poly(clip, round(20 * size), 40)
    if rng.random() < 0.3:
        room = rng.normal(size=400) * np.exp(-np.arange(400) / rng.uniform(30, 150))
        samples = np.convolve(samples, np.r_[1, room * rng.uniform(0.02, 0.1)])[: len(samples)]
    band = rng.uniform(60, 350), rng.uniform(3100, 3900)
    samples = at_level(lfilter(*butter(rng.integers(1, 4), band, "bandpass", fs=LINE_RATE), samples), -22)
    if rng.random() < 0.2:
        samples = at_level(np.tanh(samples * rng.uniform(3, 12)), -22)
    return through_codec(samples, "GSM610" if rng.random() < 0.3 else "ULAW")
