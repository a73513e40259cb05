"""`examples/llm/decoding.py` beside transformers and llama.cpp, in SmolLM2-135M's shape.

The weights are random. Each contender reads 512 tokens, and then takes greedy steps from there.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from tqdm import tqdm

import npujax
from benchmarks.case import Run, nbytes, on_gpu
from benchmarks.measure import Rows, apart, check_agreement, median_ratio, study_row, take_turns
from benchmarks.studies import language_model
from benchmarks.studies.decoding import reader
from benchmarks.studies.language_model import Settings
from llm import decoding
from llm.config import config_of
from llm.layout import BITS, layout_of
from llm.llama import Weights, for_generation, quantized
from llm.sampling import Sampling

PROMPT, STEPS = 512, 16
_IN_LLAMA_CPP = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


class Contender(NamedTuple):
    read: Run  # Reads the prompts afresh.
    decode: Callable[..., Any]  # Takes `STEPS` steps from the end of the prompts.
    scores: Callable[[], Any]  # Of the first sequence's next token.


def _ours(settings: Settings, params: Weights, prompts: np.ndarray) -> Contender:
    config, greedy = config_of(settings), Sampling(temperature=0)
    count = len(prompts)
    sequences = decoding.Sequences(config, params, count)
    sequences.make_room([PROMPT + STEPS] * count)

    def advance(new_tokens: list[Any], size: int) -> list[int]:
        return sequences.advance(sequences.extended(new_tokens, size), greedy)

    def rewind(length: int) -> None:
        for sequence in range(count):
            sequences.cut(sequence, length)

    def read() -> None:
        rewind(0)
        for sequence, prompt in enumerate(prompts):
            for start in range(0, PROMPT, decoding.CHUNK):
                chunk = prompt[start : start + decoding.CHUNK]
                advance([chunk if i == sequence else [] for i in range(count)], decoding.CHUNK)

    def decode(most_steps: int | None = None) -> None:
        rewind(PROMPT)
        drawn, in_a_call = [[0]] * count, most_steps or sequences.most_steps
        for taken in range(0, STEPS, in_a_call):
            batch = sequences.extended([tokens[-1:] for tokens in drawn], count)
            drawn = sequences.run_on(batch, min(in_a_call, STEPS - taken), greedy)

    def scores() -> jax.Array:
        rewind(PROMPT)
        batch = sequences.extended([[0]] * count, count)
        return jax.jit(partial(decoding.forward, config))(params, sequences.cache, batch)[1][0]

    return Contender(read, decode, scores)


def _transformers(settings: Settings, prompts: np.ndarray) -> Contender:
    model, cache = language_model.in_transformers(settings, "bfloat16").eval(), None

    @torch.inference_mode()
    def advance(tokens: torch.Tensor) -> torch.Tensor:
        nonlocal cache
        tokens = tokens.to(model.device)
        result = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        cache = result.cache
        return result.logits

    def read() -> None:
        nonlocal cache
        cache = None
        advance(torch.from_numpy(prompts))

    def first_step() -> torch.Tensor:
        assert cache is not None
        if extra := cache.get_seq_length() - PROMPT:
            cache.crop(-extra)
        return advance(torch.zeros(len(prompts), 1, dtype=torch.int64))

    def decode() -> None:
        scores = first_step()
        for _ in range(STEPS - 1):
            scores = advance(scores.argmax(-1))

    return Contender(read, decode, lambda: first_step()[0, 0])


def _llama_cpp(settings: Settings, kind: str, prompt: np.ndarray, flash: bool) -> Contender:
    from benchmarks.studies import llama_cpp_peer

    stored = jax.tree.leaves(layout_of(settings))
    tensors = {name: language_model.weight(name, s.shape) for s in stored for name in s.names}
    advance = llama_cpp_peer.load(settings, tensors, kind, torch.get_num_threads(), flash)

    def decode() -> None:
        token = 0
        for length in range(PROMPT, PROMPT + STEPS):
            token = int(advance(length, [token]).argmax())

    return Contender(
        partial(advance, 0, prompt.tolist()), decode, lambda: torch.from_numpy(advance(PROMPT, [0]))
    )


def _has_llama_cpp() -> bool:
    return all(map(importlib.util.find_spec, ["gguf", "llama_cpp"]))


def rows_of(weights: str, count: int, scale: float, rounds: int) -> Rows:
    settings = language_model.settings_of(scale)
    floats, bits = language_model.params_of(settings, "bfloat16"), BITS.get(weights)
    params = for_generation(quantized(floats, bits) if bits else floats, bits)
    prompts = np.random.default_rng(0).integers(settings.vocab_size, size=(count, PROMPT))
    contenders = {"npujax": _ours(settings, params, prompts)}
    contenders["transformers"] = _transformers(settings, prompts)
    if count == 1 and not on_gpu() and _has_llama_cpp():
        for name, flash in (("llama.cpp", False), ("llama.cpp_flash", True)):
            contenders[name] = _llama_cpp(settings, _IN_LLAMA_CPP[weights], prompts[0], flash)
    for contender in contenders.values():
        contender.read()
    # Thirty layers of random weights make much of each rounding. With 4 bits they leave nothing to
    # compare, so there ours is held against the same rounded weights as floats.
    if weights == "int4":
        restored = _ours(settings, _dequantized(params), prompts)
        restored.read()
        check_agreement({"npujax": contenders["npujax"].scores, "floats": restored.scores}, 0.25)
    else:
        check_agreement({name: contender.scores for name, contender in contenders.items()}, 0.25)

    def row(name: str, seconds: dict[str, list[float]]) -> dict[str, Any]:
        peers = [times for peer, times in seconds.items() if peer in contenders.keys() - {"npujax"}]
        ratio = max(median_ratio(seconds["npujax"], times) for times in peers)
        return study_row(f"generation/{name}", seconds, ratio)

    steps = {name: contender.decode for name, contender in contenders.items()}
    steps["npujax_one_step_a_call"] = partial(contenders["npujax"].decode, most_steps=1)
    read_weights = reader(nbytes((params.layers, params.norm, params.output_layer())))
    steps["reading"] = lambda: [jax.block_until_ready(read_weights()) for _ in range(STEPS)]
    each_step = {
        name: [t / STEPS for t in times] for name, times in take_turns(steps, rounds).items()
    }
    rows = [row(f"step/{weights}/{count}", each_step)]
    if count == 1:
        reads = {name: contender.read for name, contender in contenders.items()}
        if weights in BITS:
            reads["npujax_bfloat16"] = _ours(settings, for_generation(floats), prompts).read
        rows.append(row(f"prompt/{weights}", take_turns(reads, rounds)))
    return rows


def _dequantized(params: Weights) -> Weights:
    def is_quantized(node: Any) -> bool:
        return isinstance(node, npujax.QuantizedWeight)

    def as_floats(node: Any) -> Any:
        return node.dequantize() if is_quantized(node) else node

    return jax.tree.map(as_floats, params, is_leaf=is_quantized)


def study(scale: float, rounds: int) -> Rows:
    """The ratio is npujax's time over the fastest peer's. "reading" only reads the weights."""
    if not on_gpu() and not _has_llama_cpp():
        tqdm.write("llama.cpp is left out. docs/speed.md says how to install it.")
    runs = ("bfloat16", 1), ("int8", 1), ("int4", 1), ("bfloat16", 8)
    return [row for weights, count in runs for row in apart(rows_of, weights, count, scale, rounds)]
