"""Conversations and adapters, beside transformers and peft. Nothing is downloaded."""

import json
import re
import shutil
import sys

import finetune
import jax
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from llm import llama, lora
from llm.pretrained import Pretrained
from llm.tuning import answers as chat
from llm.tuning import conversations

import npujax
from tests.examples.test_finetune import TEXT, load_in_transformers, save_model, share_of_scale

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standard_promotion")]

PROMPT = "{% if add_generation_prompt %}[assistant] {% endif %}"
PLAIN = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<end>{% endfor %}" + PROMPT
MARKED = (
    "{% for m in messages %}[{{ m.role }}] {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}" + PROMPT
)
ROLES = "user", "assistant"


def messages_of(*contents):
    return [{"role": ROLES[i % 2], "content": content} for i, content in enumerate(contents)]


WORDS = TEXT.split()
CHATS = [
    messages_of(*(" ".join(WORDS[9 * i + j :][: 1 + (i + j) % 4]) for j in range(2 + i % 2 * 2)))
    for i in range(12)
]
LINES = [json.dumps({"messages": messages}) for messages in CHATS]


def save_chat_model(name, folder):
    save_model(name, folder)
    (folder / "chat_template.jinja").write_text(PLAIN)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Pretrained(str(folder))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model("llama", tmp_path_factory.mktemp("model"))


def read(model, folder, text):
    (folder / "chats.jsonl").write_bytes(text.encode())
    return conversations.read(folder / "chats.jsonl", chat.template_of(model), model.tokenizer())


def loss_in_transformers(theirs, folder, chats):
    """Each conversation by itself, with transformers' own mask from a template that has one."""
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    total = count = 0
    for messages in chats:
        options = {"return_assistant_tokens_mask": True, "return_tensors": "pt"}
        batch = tokenizer.apply_chat_template(messages, chat_template=MARKED, **options)
        labels = batch["input_ids"].masked_fill(batch["assistant_masks"] == 0, -100)
        answers = batch["assistant_masks"].sum()
        total, count = (
            total + answers * theirs(batch["input_ids"], labels=labels).loss,
            count + answers,
        )
    return total / count


@pytest.mark.parametrize("name", ["llama 3", "gemma 3"])
def test_the_first_losses_are_transformers_on_the_unpacked_conversations(name, tmp_path):
    ours, theirs = save_chat_model(name, tmp_path), load_in_transformers(tmp_path)
    (pack,) = conversations.packs(read(ours, tmp_path, "\n".join(LINES[:5])), 600)
    params, optimizer = ours.load(np.float32), npujax.optim.adamw(1e-3, weight_decay=0.01)
    step, carry = finetune.training_step(ours.config, optimizer), (params, optimizer.init(params))
    their_optimizer = torch.optim.AdamW(theirs.parameters(), 1e-3, weight_decay=0.01)
    for _ in range(3):
        carry, loss = step(carry, pack)
        expected = loss_in_transformers(theirs, tmp_path, CHATS[:5])
        assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
        expected.backward()
        their_optimizer.step()
        their_optimizer.zero_grad()


LAST_THINKS = (
    "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
)
TEMPLATES = {
    "plain": (PLAIN, ["b<end>", "d<end>"]),
    "marked": (MARKED.replace("<end>{% endgeneration %}", "{% endgeneration %}<end>"), ["b", "d"]),
    "the last turn thinks": (
        PLAIN.replace("{{ m.content }}", LAST_THINKS),
        ["b<end>", "<think></think>d<end>"],
    ),
    "the prompt thinks": (
        PLAIN.replace("[assistant] ", "[assistant] <think>"),
        ["b<end>", "d<end>"],
    ),
    "an end of the text": (
        PLAIN.replace("{% endif %}", "{% else %}$end{% endif %}"),
        ["b<end>", "d<end>$end"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_where_the_answers_are(name):
    source, expected = TEMPLATES[name]
    text, spans = chat.Template(source, {}).with_answers(messages_of("b", "b", "d b", "d"))
    assert [text[start:stop] for start, stop in spans] == expected
    assert all(text[:start].endswith("[assistant] ") for start, _ in spans)


def test_a_template_gets_the_tools_and_stays_in_its_sandbox():
    text, _ = chat.Template("{{ tools | tojson }}" + PLAIN, {}).with_answers(CHATS[0], ["<é>"])
    assert text.startswith('["<é>"][user]')
    for source in ("{{ messages.append(1) }}", "{{ messages.__class__.__name__ }}"):
        with pytest.raises(ValueError, match=r"chat template failed.*unsafe"):
            chat.Template(source, {}).prompt(CHATS[0])


def test_a_file_as_people_save_it(model, tmp_path):
    chats = [*CHATS, messages_of("{{ 1 }}", "a\u2028b")]
    records = [{"id": 7, "messages": [m | {"name": None} for m in own]} for own in chats]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    untidy = read(model, tmp_path, "\ufeff" + "\r\n \r\n".join(lines) + "\r\n\r\n")
    tidy = read(model, tmp_path, "\n".join(json.dumps({"messages": own}) for own in chats))
    np.testing.assert_equal(untidy, tidy)
    assert (
        model.tokenizer().decode(tidy[-1].tokens) == "[user] {{ 1 }}<end>[assistant] a\u2028b<end>"
    )


@given(st.lists(st.integers(2, 21), max_size=60))
def test_any_conversations_are_each_packed_whole_and_once(lengths):
    given = [
        conversations.Conversation(100 * i + np.arange(n), np.arange(n) % 2 == 1)
        for i, n in enumerate(lengths)
    ]
    found = []
    for pack in conversations.packs(given, 20):
        used = pack.lengths.sum()
        *sequences, _ = np.split(pack.tokens, np.cumsum(pack.lengths[pack.lengths > 0]))
        found += [tokens.tolist() for tokens in sequences]
        expected = np.where(
            (pack.positions % 2 == 0) & (np.arange(20) < used), pack.tokens + 1, -100
        )
        np.testing.assert_array_equal(pack.labels, expected)
        np.testing.assert_array_equal(pack.positions, pack.tokens % 100)
    assert sorted(found) == [conversation.tokens[:-1].tolist() for conversation in given]


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    """Runs the script on a file of these lines, and gives what it printed."""
    shutil.copytree(model.folder, tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)

    def run(lines, *args):
        (tmp_path / "chats.jsonl").write_text("\n".join(lines))
        options = "chats.jsonl", "--model=tiny", "--length=160", "--lr=0.01", "--out=out"
        monkeypatch.setattr(sys, "argv", ["finetune.py", *options, *args])
        finetune.main()
        return capsys.readouterr()

    return run


def held_out_losses(printed):
    return [float(loss) for loss in re.findall(r": +([\d.]+) nats", printed.out)]


@pytest.mark.optimized
def test_a_whole_model_and_then_adapters_learn_and_load(run, tmp_path):
    import peft

    out = tmp_path / "out" / "model"
    for options, load in [
        ([], load_in_transformers),
        (["--lora-rank=4"], peft.AutoPeftModelForCausalLM.from_pretrained),
    ]:
        before, after = held_out_losses(run(LINES, "--steps=12", *options))
        for loss, theirs in [(before, load_in_transformers("tiny")), (after, load(out))]:
            expected = loss_in_transformers(theirs, "tiny", CHATS[-1:]).item()
            assert loss == pytest.approx(expected, abs=1e-3)
        assert after < before - 0.1
    assert not (out / "model.safetensors").exists() and not (out / "config.json").exists()


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3_moe"])
def test_adapters_give_pefts_logits_attached_and_loaded_again(name, tmp_path):
    import peft

    model, folder = save_chat_model(name, tmp_path / "base"), tmp_path / "adapters"
    initial = lora.initial(model.layout, 3, 0)
    adapters = optax.tree.random_like(jax.random.key(0), initial, dtype=np.float32)
    adapters = optax.tree.scale(0.1, adapters)
    model.save_adapters(adapters, folder)
    tokens, again = np.arange(20)[None], Pretrained(str(folder))
    theirs = peft.PeftModel.from_pretrained(load_in_transformers(model.folder), folder)
    expected = theirs(torch.tensor(tokens)).logits
    logits = jax.jit(llama.logits, static_argnums=0)
    attached = lora.attached(model.layout, model.load(np.float32), adapters)
    for params in (attached, again.load(np.float32)):
        got = torch.from_dlpack(logits(model.config, params, tokens))
        assert share_of_scale(got, expected) < 1e-5


def test_pefts_own_adapters_load_or_are_refused_by_name(model, tmp_path):
    import peft

    settings = peft.LoraConfig(r=2, lora_alpha=5, use_rslora=True, target_modules="all-linear")
    theirs = peft.get_peft_model(load_in_transformers(model.folder), settings)
    for param in filter(lambda param: param.requires_grad, theirs.parameters()):
        param.data.normal_(0, 0.1)
    theirs.save_pretrained(tmp_path)
    ours, tokens = Pretrained(str(tmp_path)), np.arange(20)[None]
    got = torch.from_dlpack(llama.logits(ours.config, ours.load(np.float32), tokens))
    assert share_of_scale(got, theirs(torch.tensor(tokens)).logits) < 1e-5
    assert ours.tokenizer().to_str() == model.tokenizer().to_str()

    settings.use_dora = True
    settings.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="use_dora"):
        Pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "it is not JSON"),
        ('{"text": "a"}', 'a list of "messages"'),
        ("[1]", 'a list of "messages"'),
        ('{"messages": [{"from": "human"}]}', 'message 1 must be an object with a "role"'),
        (json.dumps({"messages": messages_of("a", 5)}), "message 2 must have text"),
        (json.dumps({"messages": messages_of("a")}), 'no message has the role "assistant"'),
        (json.dumps({"messages": messages_of("a", "\ud800")}), "surrogates not allowed"),
    ],
)
def test_a_bad_line_is_an_error_with_its_number(line, message, run, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: chats.jsonl, line 4: [^\n]*{message}[^\n]*$"):
        run([*LINES[:2], "", line, *LINES])
    assert not (tmp_path / "out").exists()


def test_a_line_in_another_encoding_is_named_too(model, tmp_path):
    (tmp_path / "chats.jsonl").write_bytes("\r\n".join([*LINES[:2], '"é"']).encode("latin-1"))
    with pytest.raises(ValueError, match="is not UTF-8, at line 3"):
        conversations.read(tmp_path / "chats.jsonl", chat.template_of(model), model.tokenizer())


def test_what_cannot_be_trained_is_refused(run, tmp_path):
    with pytest.raises(SystemExit, match="has 0 conversations with an answer within --length 3"):
        run(LINES, "--length=3")
    shutil.copytree("tiny", "out/model")
    with pytest.raises(SystemExit, match="--lora-rank needs a --model that is whole, and is not"):
        run(LINES, "--lora-rank=2", "--model=out/model")
    (tmp_path / "tiny" / "chat_template.jinja").unlink()
    with pytest.raises(SystemExit, match="tiny has no chat template"):
        run(LINES)


@pytest.mark.parametrize(("file", "suffix"), [("a.txt", "135M"), ("a.JSONL", "135M-Instruct")])
def test_the_default_model_follows_the_file(file, suffix, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["finetune.py", file])
    assert finetune.parse().model.endswith(suffix)
