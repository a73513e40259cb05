"""`generate.py` through its command line, beside transformers. Nothing is downloaded."""

import io
import itertools
import signal
import unicodedata
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import generate
from llm import chat, decoding, lora, streaming
from llm.pretrained import Pretrained
from llm.sampling import Sampling
from tests.examples.models import (
    TEXT,
    greedy_in_transformers,
    llama_2_tokenizer,
    load_in_transformers,
    messages_of,
    new_model,
    save_tokenizer,
    update_json,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def run(run_script, tiny):
    usual = "--model=tiny", "--weights=float32", "--temperature=0", "--tokens=12"
    return lambda *arguments: run_script(generate, *usual, *arguments).out


def their_answer(messages, **options):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer.encode(messages[-1]["content"])
    tokens = greedy_in_transformers(load_in_transformers("tiny"), prompt, 12, **options)
    return tokenizer.decode(tokens)


def shown(text):
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) != "Cc") + "\n"


def test_with_no_template_it_continues_each_text(run, tiny):
    update_json(tiny / "tokenizer_config.json", chat_template=None)
    texts = ["The format", "a"]
    expected = [f"\n> {text}\n{shown(their_answer(messages_of(text)))}" for text in texts]
    assert run(*texts) == "".join(expected)


def test_a_prompt_is_text_to_the_template_whether_it_is_an_argument_or_piped(run, monkeypatch):
    expected = shown(their_answer(messages_of("{{ 1 + 1 }}\nb")))
    assert run("{{ 1 + 1 }}\nb") == expected
    monkeypatch.setattr("sys.stdin", io.StringIO("{{ 1 + 1 }}\r\nb\r\n"))
    assert run() == expected
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert run() == shown(their_answer(messages_of("Why is the sky blue?"))) != expected


def test_the_models_repetition_penalty_is_applied(run, tiny):
    without = run("Hello")
    update_json(tiny / "generation_config.json", repetition_penalty=1.5)
    assert run("Hello") == shown(their_answer(messages_of("Hello"))) != without


def test_a_flag_comes_before_the_models_setting_and_that_before_ours(capsys):
    import transformers

    theirs = transformers.GenerationConfig(do_sample=True, temperature=0.6, top_k=20, typical_p=0.5)
    assert chat.sampling_of(theirs, top_k=3, temperature=None) == Sampling(0.6, 3, 0.9)
    assert capsys.readouterr().err == "The model's typical_p is not applied.\n"
    greedy = transformers.GenerationConfig(do_sample=False, num_beams=1)
    assert chat.sampling_of(greedy) == Sampling(0) and capsys.readouterr().err == ""


PERSIAN, FAMILY = "\u0645\u06cc\u200c\u0631\u0648\u0645", "\U0001f468\u200d\U0001f469"
WORDS = [PERSIAN, FAMILY, "\u00a0!", "\u3000", "\x1b[2J\x9b\r\x07", "<stop>"]


@pytest.fixture
def says(tiny):
    """Makes the model one that answers "a" with these tokens, and then with its `</s>`."""

    def save(*names, **settings):
        tokenizer, size = llama_2_tokenizer(*WORDS), 280
        model = new_model("llama", vocab_size=size, hidden_size=size, num_hidden_layers=1)
        for name, param in model.named_parameters():
            param.data.fill_("norm" in name)
        model.get_input_embeddings().weight.data = torch.eye(size)
        for token, following in itertools.pairwise(
            map(tokenizer.token_to_id, ["▁a", *names, "</s>"])
        ):
            model.lm_head.weight.data[following, token] = 1
        model.save_pretrained(tiny)
        save_tokenizer(tokenizer, tiny, **settings)
        return tokenizer

    return save


def test_a_stray_byte_after_a_character_spoils_only_itself(says, run):
    says("<0xC3>", "<0xA9>", "<0x80>", "▁b", "▁ab", "<0xE2>")
    assert run("a") == "é\ufffd b ab\ufffd\n"


def test_only_a_terminals_control_characters_are_removed(says, run):
    says(*WORDS[:-1], "<0x0A>", "<0x09>", "b")
    assert run("a") == "".join(WORDS[:4]) + "[2J\n\tb\n"


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_the_tokenizers_eos_token_ends_an_answer_too(file, says, run, tiny):
    says("b", "<stop>", "ab")
    assert run("a") == "b<stop>ab\n"
    update_json(tiny / file, eos_token="<stop>")
    assert run("a") == "b\n"


@pytest.mark.parametrize("stop", ["<stop>", "▁▁"])
def test_adapters_with_their_own_tokenizer_have_both_of_their_bases_stop_tokens(
    stop, says, run, tiny
):
    tokenizer = says("b", stop, "ab")
    stop_tokens = [tokenizer.token_to_id(name) for name in ("<stop>", "▁▁")]
    update_json(tiny / "generation_config.json", eos_token_id=stop_tokens)
    model = Pretrained("tiny")
    model.save_adapters(*lora.initial(model.layout, 2, 0), Path("adapters"))
    Path("adapters/generation_config.json").unlink()  # As peft saves them.
    assert run("a", "--model=adapters") == "b\n"


@given(st.text("ab \né字\U0001f468\u200d"))
def test_any_text_is_streamed_as_it_is_decoded_whole(any_tokenizer, text):
    tokens, streamed = any_tokenizer.encode(text), streaming.Text(any_tokenizer)
    pieces = [streamed.add(token) for token in [*tokens, None]]
    assert "".join(pieces) == text and pieces[-1] == ""


def test_later_answers_wait_for_earlier_ones(tiny_folder, capsys):
    tokenizer = Pretrained(str(tiny_folder)).tokenizer
    (a,), (b,), accented = map(tokenizer.encode, "abé")
    events = [(1, b), (0, accented[0]), (1, None), (0, accented[1]), (0, a), (0, None)]
    assert streaming.stream(events, tokenizer, ["1: ", "2: "]) == ["éa", "b"]
    assert capsys.readouterr().out == "1: éa\n2: b\n"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [(TEXT, r"\d+ tokens, and the model takes 1 to 2047"), ("", "0 tokens.*")],
    ids=["long", "empty"],
)
def test_a_prompt_that_does_not_fit_is_one_line(prompt, message, run, tiny):
    update_json(tiny / "tokenizer_config.json", chat_template=None)
    with pytest.raises(SystemExit, match=f"^error: prompt 2 has {message}$"):
        run("a", prompt)


@pytest.fixture
def converse(run, monkeypatch):
    """Types these lines at a terminal. It gives what was printed, and the tokens that were read."""

    def type_lines(*lines):
        terminal, read, extended = io.StringIO("\n".join(lines)), [], decoding.Sequences.extended
        terminal.isatty = lambda: True
        monkeypatch.setattr("sys.stdin", terminal)
        monkeypatch.setattr(
            decoding.Sequences,
            "extended",
            lambda self, new, size: read.extend(new[0]) or extended(self, new, size),
        )
        return run().split("\n> ")[1:-1], Pretrained("tiny").tokenizer.decode(read)

    return type_lines


def test_a_conversation_remembers_its_turns_and_reads_each_once(converse):
    printed, read = converse("Hello", " ", TEXT.replace("\n", " "), "And?")
    first = their_answer(messages_of("Hello"))
    second = their_answer(messages_of("Hello", first, "And?"))
    assert printed == [shown(first), "", "", shown(second)]
    assert second != their_answer(messages_of("And?")) and read.count("Hello") == 1


def test_a_conversation_that_outgrows_the_context_forgets_its_oldest_turn(converse, tiny):
    update_json(tiny / "config.json", max_position_embeddings=50)
    printed, _ = converse("Hello", "And?")
    assert printed == [shown(their_answer(messages_of(text))) for text in ("Hello", "And?")]


def test_ctrl_c_ends_an_answer_and_not_the_conversation(says, converse, monkeypatch):
    says("b", "ab", "▁b")
    steps, calls = decoding.steps, itertools.count(1)

    def interrupted(*arguments):
        result = steps(*arguments)  # The cache that it was given is gone by now.
        if next(calls) == 1:
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(decoding, "steps", interrupted)
    assert converse("a", "a")[0] == ["b\n", "bab b\n"]
