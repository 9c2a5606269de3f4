"""Times Kyutai's PyTorch implementation, the `moshi` package, with random weights of the real shapes.

Prints one JSON object a line, as each result comes. Its `measure` is one of:

  mimi      a frame through Mimi and back: `calls`, `step_ms`
  step      Mimi in, the 7B at bf16, Mimi out: `calls`, `compiled`, `step_ms`
  capacity  the best of the `step` lines: `calls` within 80 ms, and `one_call_ms`
  matmul    one of Helium's products in cuBLAS at bf16, cold: `name`, `shape`, `rows`, `microseconds`

A measurement that fails, as for lack of memory, has `error` in place of its time. Steps are batched and streaming, have
full caches, and include the copies to and from the host. On a GPU they use the package's own CUDA graphs, first with
plain kernels and then with its `torch.compile`d ones, which take a while to build.

  python scripts/peer/pytorch.py --device cuda                    # matmul, step and capacity
  python scripts/peer/pytorch.py --device cpu mimi --calls 1,5
"""

import argparse
import gc
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from moshi.models import LMGen, LMModel, MimiModel, loaders
from moshi.utils.compile import no_compile

FRAME_MS = 80.0
FULL_CONTEXT = 3000
# The first step compiles, the second captures the graphs, and the decoder starts one step late.
WARM_UP_STEPS = 4
HELIUM_MATRICES = {
    "qkv": (12288, 4096),
    "attention_out": (4096, 4096),
    "gate_up": (22528, 4096),
    "down": (4096, 11264),
}
MATMUL_ROWS = (1, 8, 16)
# Copies of a matrix take turns until they fill this much, which is many times any card's L2 cache.
COLD_BYTES = 1 << 30


def report(measure: str, **fields: Any) -> None:
    print(json.dumps({"measure": measure, **fields}), flush=True)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def fill_with_noise(tensor: torch.Tensor, deviation: float) -> None:
    """Repeats a short run of noise, as drawing billions of numbers would take minutes on a CPU."""
    flat = tensor.view(-1)
    noise = (deviation * torch.randn(min(len(flat), 65_537), device=flat.device)).to(flat.dtype)
    whole = len(flat) // len(noise) * len(noise)
    flat[:whole].view(-1, len(noise)).copy_(noise)
    flat[whole:].copy_(noise[: len(flat) - whole])


def make_mimi(device: torch.device) -> MimiModel:
    mimi = loaders.get_mimi(None, device=device)
    for name, buffer in mimi.named_buffers():
        if name.endswith("embedding_sum"):
            buffer.normal_()
    return mimi


def make_language_model(device: torch.device, context: int) -> LMModel:
    with torch.device("meta"):
        model = loaders.get_moshi_lm(None, device="meta", lm_kwargs_overrides={"context": context})
    model.to_empty(device=device)
    for name, parameter in model.named_parameters():
        if name.endswith("alpha"):
            parameter.fill_(1.0)
        else:
            fill_with_noise(parameter, parameter.shape[-1] ** -0.5)
    return model


def fill_caches(model: MimiModel | LMModel) -> None:
    for state in model.get_streaming_state().values():
        if (ring := getattr(state, "kv_cache", None)) is not None:
            fill_with_noise(ring.cache, 1.0)
            ring.end_offset.fill_(ring.capacity)
            state.offset.fill_(ring.capacity)


@contextmanager
def streaming(mimi: MimiModel, generator: LMGen | None, calls: int) -> Iterator[None]:
    models = [mimi] if generator is None else [mimi, generator.lm_model]
    try:
        with mimi.streaming(calls), nullcontext() if generator is None else generator.streaming(calls):
            for model in models:
                fill_caches(model)
            yield
    finally:
        # A start that runs out of memory leaves some layers streaming.
        for module in models if generator is None else [*models, generator]:
            module._stop_streaming()


def time_steps(mimi: MimiModel, generator: LMGen | None, calls: int, steps: int) -> dict[str, float]:
    device = next(mimi.parameters()).device
    frames = 0.1 * torch.randn(calls, 1, mimi.frame_size, pin_memory=device.type == "cuda")
    times = []
    with streaming(mimi, generator, calls):
        for _ in range(WARM_UP_STEPS + steps):
            start = time.perf_counter()
            codes = mimi.encode(frames.to(device, non_blocking=True))
            if generator is None:
                mimi.decode(codes).cpu()
            elif (tokens := generator.step(codes)) is not None:
                mimi.decode(tokens[:, 1:]).cpu()
                tokens[:, 0].cpu()
            times.append(1e3 * (time.perf_counter() - start))
    times = sorted(times[WARM_UP_STEPS:])
    return {"p50": statistics.median(times), "p99": times[math.ceil(0.99 * steps) - 1]}


def measure_step(mimi: MimiModel, generator: LMGen | None, calls: int, steps: int, compiled: bool) -> float | None:
    """Reports one batch size, and gives its median in milliseconds if it ran."""
    outcome: dict[str, Any]
    try:
        with nullcontext() if compiled else no_compile():
            outcome = {"step_ms": time_steps(mimi, generator, calls, steps)}
    except RuntimeError as error:
        outcome = {"error": first_line(error)}
    report("mimi" if generator is None else "step", calls=calls, compiled=compiled, **outcome)
    gc.collect()
    torch.cuda.empty_cache()
    return float(outcome["step_ms"]["p50"]) if "step_ms" in outcome else None


def sweep(measure: Callable[[int], float | None], most: int, deadline: float) -> dict[int, float]:
    """Closes in on the most calls, up to `most`, whose step fits a frame. Gives the times of the sizes that ran."""
    times: dict[int, float] = {}
    good, bad, calls = 0, most + 1, 1
    while good + 1 < bad and time.monotonic() < deadline:
        if (milliseconds := measure(calls)) is not None:
            times[calls] = milliseconds
        if milliseconds is not None and milliseconds <= FRAME_MS:
            good = calls
        else:
            bad = calls
        if good and bad in times:
            # A step's time is nearly linear in its calls.
            share = (FRAME_MS - times[good]) / (times[bad] - times[good])
            calls = max(good + 1, good + int(share * (bad - good)))
        else:
            # Memory is the bound, and `most` is close to it; the gap doubles in case it is not.
            calls = max((good + bad) // 2, bad - max(1, most - bad))
    return times


def measure_capacity(mimi: MimiModel, generator: LMGen, steps: int, deadline: float) -> None:
    model = generator.lm_model
    cache_bytes = 2 * 2 * len(model.transformer.layers) * model.context * model.dim
    torch.cuda.empty_cache()
    most = torch.cuda.mem_get_info(model.device)[0] // cache_bytes
    best: dict[int, float] = {}
    try:
        for compiled in (False, True):

            def measure(calls: int, compiled: bool = compiled) -> float | None:
                return measure_step(mimi, generator, calls, steps, compiled)

            # Compiling saves no memory, so it cannot add calls where memory was the bound.
            limit = 1 if compiled and max(best.values(), default=math.inf) <= FRAME_MS else most
            for calls, milliseconds in sweep(measure, limit, deadline if compiled else math.inf).items():
                best[calls] = min(milliseconds, best.get(calls, math.inf))
            # Said after each pass, so that a result stands even if compiling is cut short. The last line counts.
            held = max((calls for calls, milliseconds in best.items() if milliseconds <= FRAME_MS), default=0)
            report("capacity", calls=held, step_ms=best.get(held), one_call_ms=best.get(1))
    except Exception as error:  # noqa: BLE001 - a compiler can fail in any way, and the plain figures still stand
        report("step", error=first_line(error))


def time_matmul(copies: list[torch.Tensor], rows: int) -> float:
    """The median microseconds of one product, inside a CUDA graph."""
    values = torch.randn(rows, copies[0].shape[1], device=copies[0].device, dtype=torch.bfloat16)
    # cuBLAS sets itself up on first use, which a capture would not allow.
    torch.nn.functional.linear(values, copies[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for matrix in copies:
            torch.nn.functional.linear(values, matrix)
    times = []
    for _ in range(15):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The first replay keeps the device busy while the timed one is queued.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / len(copies))
    return float(statistics.median(times))


def measure_matmuls(device: torch.device) -> None:
    for name, shape in HELIUM_MATRICES.items():
        count = math.ceil(COLD_BYTES / (2 * math.prod(shape)))
        copies = [0.02 * torch.randn(shape, device=device, dtype=torch.bfloat16) for _ in range(count)]
        for rows in MATMUL_ROWS:
            try:
                report("matmul", name=name, shape=shape, rows=rows, microseconds=time_matmul(copies, rows))
            except RuntimeError as error:
                report("matmul", name=name, shape=shape, rows=rows, error=first_line(error))


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", nargs="?", choices=["mimi", "step", "matmul"], help="default: matmul and step")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--calls", type=counts, help="batch sizes, as 1,5; default: 1, or a GPU's capacity for step")
    parser.add_argument("--steps", type=int, default=15, help="timed steps of each size (default: %(default)s)")
    parser.add_argument("--context", type=int, default=FULL_CONTEXT, help="the 7B's cache (default: %(default)s steps)")
    parser.add_argument("--seconds", type=float, default=60, help="start no compiled size after (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; use --device cpu")
    if arguments.device == "cpu" and arguments.measure not in ("mimi", "step"):
        parser.error("on the CPU, name mimi or step (which needs 17 GB of memory)")
    if min(arguments.steps, arguments.context, *arguments.calls or []) < 1:
        parser.error("--calls, --steps and --context are at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    deadline, device = time.monotonic() + arguments.seconds, torch.device(arguments.device)
    on_gpu = device.type == "cuda"
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    name = torch.cuda.get_device_name() if on_gpu else f"CPU ({torch.get_num_threads()} threads)"
    report("setup", device=name, torch=torch.__version__)
    if arguments.measure in (None, "matmul"):
        measure_matmuls(device)
    if arguments.measure == "matmul":
        return
    mimi = make_mimi(device)
    generator = None if arguments.measure == "mimi" else LMGen(make_language_model(device, arguments.context))
    if on_gpu and generator is not None and arguments.calls is None:
        measure_capacity(mimi, generator, arguments.steps, deadline)
    else:
        for calls in arguments.calls or [1]:
            # The package itself compiles its layers only on a GPU.
            measure_step(mimi, generator, calls, arguments.steps, compiled=on_gpu)


if __name__ == "__main__":
    main()
