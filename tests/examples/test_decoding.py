"""The paged cache and the sampler, beside transformers. Only the last test downloads a model."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from llm import chat, decoding, llama
from llm.pretrained import Pretrained
from llm.sampling import Sampling, sample
from tests.examples.models import TEXT, greedy_in_transformers, load_in_transformers, save_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standard_promotion")]

GREEDY = Sampling(temperature=0)


def sequences_of(folder, count, dtype=jnp.float32):
    model = Pretrained(str(folder))
    return decoding.Sequences(model.config, model.load(dtype), count)


def answers(sequences, prompts, count, sampling=GREEDY, stop_tokens=(), seed=0, **options):
    rules, tokens = (
        decoding.Rules(sampling, seed, stop_tokens, count, 10_000),
        [[] for _ in prompts],
    )
    for sequence, token in decoding.generate(sequences, prompts, rules, **options):
        tokens[sequence].append(token)
    assert all(own.pop() is None for own in tokens)
    return tokens


def random_prompts(*lengths):
    return [np.random.default_rng(length).integers(4, 300, length).tolist() for length in lengths]


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["llama 3", "qwen3_moe", "gemma 3"])
def test_a_batch_has_transformers_greedy_tokens(name, tmp_path):
    theirs, prompts = save_model(name, tmp_path).eval(), random_prompts(1, decoding.CHUNK + 30, 17)
    expected = [greedy_in_transformers(theirs, prompt, 64) for prompt in prompts]
    assert len({tuple(tokens) for tokens in expected}) == 3
    assert answers(sequences_of(tmp_path, 3), prompts, 64) == expected


def test_a_stop_token_ends_only_its_own_sequence(tiny_folder):
    sequences, prompts = sequences_of(tiny_folder, 2), random_prompts(3, 9)
    sampling = Sampling(temperature=1, top_p=1)
    first, second = answers(sequences, prompts, 8, sampling)
    stop = next(token for token in first[2:] if token not in second + first[:2])
    assert answers(sequences, prompts, 8, sampling, {stop}) == [first[: first.index(stop)], second]


def test_several_steps_in_a_call_draw_the_tokens_of_single_steps(tiny_folder):
    """The first sequence stops early, and the others then cross a page without it."""
    several, single = sequences_of(tiny_folder, 3), sequences_of(tiny_folder, 3)
    single.most_steps = 1
    prompts, sampling = random_prompts(2, 13, 30), Sampling(temperature=1, repetition_penalty=1.5)
    stop = answers(single, prompts, 3, sampling)[0][-1]
    expected = answers(single, prompts, 21, sampling, {stop})
    assert several.most_steps > 1 and len(expected[0]) < 3 and max(map(len, expected)) == 21
    assert answers(several, prompts, 21, sampling, {stop}) == expected


def test_a_finished_sequence_gives_its_pages_to_the_others(tiny_folder):
    """The first ends at once. The second then grows to a length at which both would not fit."""
    sequences, prompts = sequences_of(tiny_folder, 2), random_prompts(600, 3)
    rules = decoding.Rules(Sampling(0, repetition_penalty=2.0), 0, (), 10_000, 601)
    events = list(decoding.generate(sequences, prompts, rules))
    theirs = load_in_transformers(tiny_folder)
    expected = greedy_in_transformers(theirs, prompts[1], 598, repetition_penalty=2.0)
    assert [token for sequence, token in events if sequence == 1] == [*expected, None]
    assert sorted(sequences.free_pages) == list(range(decoding.LEAST_PAGES))


def test_a_later_turn_reads_only_what_is_new_and_the_cache_grows(tiny_folder, monkeypatch):
    sequences, (first, more) = sequences_of(tiny_folder, 1), random_prompts(700, 400)
    (answer,) = answers(sequences, [first], 20, keeps_pages=True)
    read, extended = [], sequences.extended
    monkeypatch.setattr(
        sequences, "extended", lambda new, size: read.extend(new[0]) or extended(new, size)
    )
    second = first + answer[:5] + more  # As if the template had written the answer's end anew.
    (tokens,) = answers(sequences, [second], 9, keeps_pages=True)
    assert tokens == greedy_in_transformers(load_in_transformers(tiny_folder), second, 9)
    assert read[: len(more)] == more and len(read) == len(more) + len(tokens) - 1
    assert sequences.tokens[0] == second + tokens[:-1]
    assert len(sequences.cache[0][0]) == 2 * decoding.LEAST_PAGES


def test_two_programs_serve_other_lengths_and_settings(tiny_folder):
    decoding.step.clear_cache()
    decoding.steps.clear_cache()
    answers(sequences_of(tiny_folder, 2), random_prompts(2, 300), 40, Sampling(0.0))
    answers(
        sequences_of(tiny_folder, 2), random_prompts(31, 5), 3, Sampling(0.5, top_p=0.3), seed=9
    )
    assert decoding.step._cache_size() == decoding.steps._cache_size() == 1


@pytest.mark.parametrize("options", [{"top_k": 4, "top_p": 0.7}, {"top_k": 0, "min_p": 0.4}])
def test_samples_follow_what_the_settings_keep(options):
    scores = jnp.tile(2 * jnp.log(jnp.array([1.0, 6, 0.5, 3, 2])), (4000, 1))
    sampling = Sampling(**{"temperature": 2, "top_p": 1} | options)
    drawn = sample(scores, sampling, False, jax.random.split(jax.random.key(0), 4000))
    shares = np.bincount(drawn, minlength=5) / 4000
    np.testing.assert_allclose(shares, [0, 2 / 3, 0, 1 / 3, 0], 0.06)


def test_the_top_k_are_found_without_sorting_the_vocabulary():
    arguments = jnp.zeros((1, 5000)), Sampling(), False, jax.random.split(jax.random.key(0), 1)
    text = jax.jit(sample).lower(*arguments).compile().as_text()
    assert not any("5000" in line and " sort(" in line for line in text.splitlines())


@pytest.mark.parametrize(
    ("family", "bits", "most_error"),
    [("qwen2.5", None, 1e-6), ("llama 3", 8, 0.02), ("qwen3_moe", 4, 0.3)],
)
def test_the_weights_for_generation_give_nearly_the_same_scores(tmp_path, family, bits, most_error):
    save_model(family, tmp_path)
    model, tokens = Pretrained(str(tmp_path)), np.array(random_prompts(20))
    ready = llama.for_generation(model.load(jnp.float32, bits), bits)
    if bits:
        matrices = [a for a in jax.tree.leaves([ready.layers, ready.head]) if a.ndim > 1]
        routers = sum(isinstance(layer.mlp, llama.Experts) for layer in ready.layers)
        assert sum(matrix.dtype == jnp.float32 for matrix in matrices) == routers
    logits = jax.jit(llama.logits, static_argnums=0)
    exact, got = (logits(model.config, w, tokens) for w in (model.load(jnp.float32), ready))
    assert np.linalg.norm(got - exact) < most_error * np.linalg.norm(exact)


@pytest.mark.skipif("NPUJAX_TEST_MODEL" not in os.environ, reason="it downloads a model")
def test_a_real_model_in_float32_and_with_quantized_weights():
    name = os.environ["NPUJAX_TEST_MODEL"]
    model = Pretrained(name)
    prompt = chat.prompt_tokens(model, [{"role": "user", "content": "Why is the sky blue?"}])
    expected = greedy_in_transformers(load_in_transformers(name), prompt, 64)
    assert answers(sequences_of(name, 1), [prompt], 64) == [expected]

    windows = np.array(model.tokenizer.encode(TEXT)[: 8 * 513]).reshape(8, 513)
    weights, loss = model.load(jnp.bfloat16), jax.jit(llama.loss, static_argnums=0)
    weights = weights._replace(head=weights.output_layer())
    forms = {"bfloat16": weights, "Q4_0": llama.map_linears(rounded_as_q4_0, weights)}
    forms |= {f"int{bits}": llama.quantized(weights, bits) for bits in (8, 4)}
    losses = {name: float(loss(model.config, form, windows)) for name, form in forms.items()}
    print(losses)
    assert losses["int8"] < 1.01 * losses["bfloat16"] and losses["int4"] <= losses["Q4_0"]


def rounded_as_q4_0(layer):
    import gguf

    kind = gguf.GGMLQuantizationType.Q4_0
    restored = gguf.dequantize(gguf.quantize(np.float32(layer.weight), kind), kind)
    return layer._replace(weight=jnp.array(restored, layer.weight.dtype))
