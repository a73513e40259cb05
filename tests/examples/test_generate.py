"""The example that generates text, beside transformers. Only the last test downloads a model."""

import json
import os
import sys

import generate
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from llm import decoding, llama
from llm.pretrained import Pretrained
from llm.tuning import answers as chat

from tests.examples.test_finetune import TEXT, load_in_transformers, save_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.usefixtures("standard_promotion"),
]

GREEDY = decoding.Sampling(temperature=0)
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}[assistant]{% endif %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model("llama", folder)
    return folder


def answers(model, params, prompts, count, sampling=GREEDY, stop_tokens=()):
    longest, tokens = [len(prompt) + count for prompt in prompts], [[] for _ in prompts]
    events = decoding.generate(model.config, params, prompts, longest, sampling, stop_tokens)
    for sequence, token in events:
        tokens[sequence].append(token)
    assert all(own.pop() is None for own in tokens)
    return tokens


def greedy_in_transformers(model, prompt, count):
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": []}
    tokens = torch.tensor([prompt])
    result = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), pad_token_id=0, **options
    )
    return result[0, len(prompt) :].tolist()


def random_prompts(*lengths):
    return [np.random.default_rng(length).integers(4, 300, length).tolist() for length in lengths]


@pytest.mark.parametrize("name", ["llama 3", "qwen3_moe", "gemma 3"])
def test_a_batch_has_transformers_greedy_tokens(name, tmp_path):
    theirs, model = save_model(name, tmp_path).eval(), Pretrained(str(tmp_path))
    prompts = random_prompts(1, decoding.CHUNK + 30, 17)
    expected = [greedy_in_transformers(theirs, prompt, 64) for prompt in prompts]
    assert len({tuple(tokens) for tokens in expected}) == 3
    assert answers(model, model.load(jnp.float32), prompts, 64) == expected


def test_a_stop_token_ends_only_its_own_sequence(folder):
    model = Pretrained(str(folder))
    params, prompts = model.load(jnp.float32), random_prompts(3, 9)
    sampling = decoding.Sampling(temperature=1, top_p=1)
    first, second = answers(model, params, prompts, 8, sampling)
    stop = next(token for token in first[2:] if token not in second + first[:2])
    assert answers(model, params, prompts, 8, sampling, {stop}) == [
        first[: first.index(stop)],
        second,
    ]


def test_two_programs_serve_any_lengths(folder):
    model = Pretrained(str(folder))
    params = model.load(jnp.bfloat16)
    decoding.step.clear_cache()
    answers(model, params, random_prompts(2, 300), 40)
    answers(model, params, random_prompts(31, 270), 3)
    assert decoding.step._cache_size() == 2


def test_samples_follow_what_top_k_and_top_p_keep():
    scores = jnp.tile(2 * jnp.log(jnp.array([1.0, 6, 0.5, 3, 2])), (4000, 1))
    sampling = decoding.Sampling(temperature=2, top_k=4, top_p=0.7)
    drawn = decoding.sample(scores, sampling, jnp.zeros(4000, int))
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=5) / 4000, [0, 2 / 3, 0, 1 / 3, 0], 0.06
    )


def test_int8_weights_give_nearly_the_same_scores(tmp_path):
    save_model("llama 3", tmp_path)
    model, tokens = Pretrained(str(tmp_path)), np.array(random_prompts(20))
    params = model.load(jnp.float32)
    quantized = generate.with_int8_weights(params)
    assert {
        a.dtype.name
        for a in jax.tree.leaves(quantized["layers"])
        if min(a.shape) > 1 and a.ndim == 2
    } == {"int8"}
    exact, got = (llama.logits(model.config, p, tokens) for p in (params, quantized))
    assert 0 < np.linalg.norm(got - exact) < 0.02 * np.linalg.norm(exact)


def run(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["generate.py", *map(str, arguments)])
    generate.main()
    return capsys.readouterr().out


def test_with_no_template_it_continues_each_text(folder, monkeypatch, capsys):
    model, theirs = Pretrained(str(folder)), load_in_transformers(folder)
    tokenizer, texts = model.tokenizer(), ["The format", "a"]
    options = "--model", folder, "--weights=float32", "--temperature=0", "--tokens=3"
    tokens = [greedy_in_transformers(theirs, tokenizer.encode(text).ids, 3) for text in texts]
    events = [(i, token) for i, own in enumerate(tokens) for token in [*own, None]]
    generate.stream(events, tokenizer, [f"\n> {text}\n" for text in texts])
    expected = capsys.readouterr().out
    assert run(monkeypatch, capsys, *texts, *options) == expected


def test_later_answers_wait_for_earlier_ones(folder, capsys):
    tokenizer = Pretrained(str(folder)).tokenizer()
    (a,), (b,), accented = (tokenizer.encode(text).ids for text in "abé")
    events = [(1, b), (0, accented[0]), (1, None), (0, accented[1]), (0, a), (0, None)]
    generate.stream(events, tokenizer, ["1: ", "2: "])
    assert capsys.readouterr().out == "1: éa\n2: b\n"


@pytest.mark.parametrize("is_a_file", [False, True])
def test_a_chat_template_leaves_the_prompt_as_text(is_a_file, tmp_path):
    save_model("llama", tmp_path)
    settings = {"bos_token": {"content": "<"}} | ({} if is_a_file else {"chat_template": TEMPLATE})
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    if is_a_file:
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    model = Pretrained(str(tmp_path))
    tokens = generate.prompt_tokens(model, model.tokenizer(), "{{ 1 + 1 }}")
    text = model.tokenizer().decode(tokens, skip_special_tokens=False)
    assert text == "<[user] {{ 1 + 1 }}[assistant]"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [(TEXT, r"\d+ tokens, and the model takes 1 to 2047"), ("", "0 tokens.*")],
    ids=["long", "empty"],
)
def test_a_prompt_that_does_not_fit_is_one_line(prompt, message, folder, monkeypatch, capsys):
    with pytest.raises(SystemExit, match=f"^error: prompt 2 has {message}$"):
        run(monkeypatch, capsys, "a", prompt, "--model", folder)


@pytest.mark.skipif("NPUJAX_TEST_MODEL" not in os.environ, reason="it downloads a model")
def test_a_real_model_in_float32_and_with_int8_weights():
    import transformers

    name = os.environ["NPUJAX_TEST_MODEL"]
    model, question = Pretrained(name), "Why is the sky blue?"
    tokenizer, params = model.tokenizer(), model.load(jnp.float32)
    prompt = generate.prompt_tokens(model, tokenizer, question)
    if chat.template_of(model):
        messages = [{"role": "user", "content": question}]
        theirs = transformers.AutoTokenizer.from_pretrained(name)
        assert (
            prompt == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    expected = greedy_in_transformers(load_in_transformers(name), prompt, 64)
    assert answers(model, params, [prompt], 64) == [expected]

    windows = np.array(tokenizer.encode(TEXT).ids[: 8 * 513]).reshape(8, 513)
    params, loss = model.load(jnp.bfloat16), jax.jit(llama.loss, static_argnums=0)
    before, after = (
        float(loss(model.config, p, windows)) for p in (params, generate.with_int8_weights(params))
    )
    print(f"The loss is {before:.4f}, and {after:.4f} with int8 weights.")
    assert after < 1.01 * before
