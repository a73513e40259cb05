"""Conversations, beside transformers. Nothing is downloaded."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import npujax
from llm.pretrained import Pretrained
from llm.tuning import conversations
from llm.tuning.records import File
from llm.tuning.trainer import training_step
from tests.examples.models import (
    CHAT_LINES,
    CHATS,
    PLAIN,
    TAGGED,
    as_lines,
    held_out_losses,
    load_in_transformers,
    loss_in_transformers,
    messages_of,
    save_model,
    update_json,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standard_promotion")]


@pytest.fixture
def tokenizer(tiny):
    return Pretrained("tiny").tokenizer


def read(tokenizer, content, name="chats.jsonl", length=1000):
    Path(name).write_bytes(content.encode())
    file = File(Path(name))
    assert file.has_conversations
    return conversations.read(file, tokenizer, length)


def learned(tokenizer, template, record):
    """The text of each run of tokens that are learned."""
    tokenizer.chat_template = template
    ((tokens, is_answer),) = read(tokenizer, json.dumps(record))
    edges = np.flatnonzero(np.diff(is_answer, append=False)) + 1
    return [tokenizer.decode(run).strip() for run in np.split(tokens, edges)[1::2]]


@pytest.mark.parametrize("name", ["llama 3", "gemma 3"])
def test_the_first_losses_are_transformers_on_the_unpacked_conversations(name, tiny):
    theirs, ours = save_model(name, tiny, PLAIN), Pretrained("tiny")
    (pack,) = conversations.packs(read(ours.tokenizer, CHAT_LINES)[:5], 600)
    params, optimizer = ours.load(np.float32), npujax.optim.adamw(1e-3, weight_decay=0.01)
    step, carry = training_step(ours.config, optimizer), (params, optimizer.init(params))
    their_optimizer = torch.optim.AdamW(theirs.parameters(), 1e-3, weight_decay=0.01)
    for _ in range(3):
        carry, loss = step(carry, pack)
        expected = loss_in_transformers(theirs, tiny, CHATS[:5])
        assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
        expected.backward()
        their_optimizer.step()
        their_optimizer.zero_grad()


LAST_THINKS = (
    "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
)
TEMPLATES = {
    "plain": (PLAIN, ["b<end>", "d<end>"]),
    "tagged": (TAGGED.replace("<end>{% endgeneration %}", "{% endgeneration %}<end>"), ["b", "d"]),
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
def test_where_the_answers_are_and_that_one_with_no_weight_is_not_learned(name, tokenizer):
    (template, expected), messages = TEMPLATES[name], messages_of("b", "b", "d b", "d")
    assert learned(tokenizer, template, {"messages": messages}) == expected
    for turn, others in [(1, expected[1:]), (3, expected[:1])]:
        weighed = [message | {"weight": int(i != turn)} for i, message in enumerate(messages)]
        assert learned(tokenizer, template, {"messages": weighed}) == others


def test_a_conversation_that_the_assistant_opens(tokenizer):
    messages = messages_of("", "b", "c", "d")[1:]
    assert learned(tokenizer, PLAIN, {"messages": messages}) == ["b<end>", "d<end>"]


def test_as_in_trl_an_answer_within_the_prompt_is_not_learned(tokenizer):
    *prompt, completion = messages_of("a", "b", "c", "d")
    assert learned(tokenizer, PLAIN, {"prompt": prompt, "completion": [completion]}) == ["d<end>"]


TOOLS = [{"type": "function", "function": {"name": "add", "description": "<é>"}}]
CALL = {"name": "add", "arguments": {"x": 1}}


def with_a_call(call=CALL):
    return [
        {"role": "system", "content": "Add."},
        {"role": "user", "content": "One?"},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two."},
        *messages_of("And?", "No."),
    ]


# As Mistral's does, it writes the tools before the last question, the system's message only in a
# prompt, and no content beside a call. It also refuses turns that do not alternate.
LIKE_MISTRALS = """
{%- for m in messages[1:] if m.role != 'tool' and not m.tool_calls %}
  {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('turns') }}{% endif %}
{%- endfor %}
{%- set questions = messages | selectattr('role', '==', 'user') | list %}
{%- for m in messages[1:] %}
  {%- if m.role == 'user' %}
    {%- if tools and m == questions[-1] %}[TOOLS]{{ tools | tojson }}{% endif -%}
    [Q]{% if loop.last %}{{ messages[0].content }}{% endif %}{{ m.content }}[/Q]
  {%- elif m.role == 'tool' %}[R]{{ m.content }}[/R]
  {%- else %}{# ( #}
    {%- if m.tool_calls %}[CALL]{{ m.tool_calls[0].function | tojson }}
    {%- else %}{{ m.content | trim }}{% endif %}<end>{# ) #}
  {%- endif %}
{%- endfor %}"""
WITH_TAGS = LIKE_MISTRALS.replace("{# ( #}", "{% generation %}").replace(
    "{# ) #}", "{% endgeneration %}"
)


def test_the_answers_in_a_template_like_mistrals(tokenizer):
    expected = [f"[CALL]{json.dumps(CALL)}<end>", "Two.<end>", "No.<end>"]
    assert (
        learned(tokenizer, LIKE_MISTRALS, {"messages": with_a_call(), "tools": TOOLS}) == expected
    )


@pytest.mark.parametrize(
    "case", ["a template named tool_use", "like Mistral's", "a string of JSON"]
)
def test_a_conversation_with_tools_has_transformers_loss(case, run_finetune, tiny):
    templates = {"default": PLAIN, "tool_use": WITH_TAGS}
    if case == "like Mistral's":
        templates = {"default": LIKE_MISTRALS}
    listed = [{"name": name, "template": template} for name, template in templates.items()]
    update_json(tiny / "tokenizer_config.json", chat_template=listed)
    call = CALL | {"arguments": '{"x": 1}'} if case == "a string of JSON" else CALL
    Path("chats.jsonl").write_text(as_lines([{"messages": with_a_call(call), "tools": TOOLS}] * 2))
    before, _ = held_out_losses(run_finetune("chats.jsonl", "--length=200"))
    expected = loss_in_transformers(
        load_in_transformers(tiny), tiny, [with_a_call()], WITH_TAGS, TOOLS
    )
    assert before == pytest.approx(expected.item(), abs=1e-3)


def test_calls_as_sharegpt_and_older_programs_spell_them(tokenizer):
    tokenizer.chat_template = LIKE_MISTRALS
    shared = [("human", "One?"), ("function_call", json.dumps(CALL)), ("observation", "2")]
    shared += [("gpt", "Two."), ("human", "And?"), ("gpt", "No.")]
    turns = [{"from": role, "value": value} for role, value in shared]
    older = with_a_call()
    older[2] = {"role": "assistant", "content": None, "function_call": CALL}
    records = [
        {"messages": with_a_call(), "tools": TOOLS},
        {"conversations": turns, "system": "Add.", "tools": json.dumps(TOOLS)},
        {"messages": older, "tools": TOOLS},
    ]
    plain, *others = read(tokenizer, as_lines(records))
    np.testing.assert_equal(others, [plain] * 2)


def each_message(change):
    return as_lines({"messages": [change(message) for message in chat]} for chat in PAIRS)


def in_parts(message):
    halves = message["content"][:2], message["content"][2:]
    return message | {"content": [{"type": "text", "text": half} for half in halves]}


def as_sharegpt(message):
    return {
        "from": {"user": "human", "assistant": "gpt"}[message["role"]],
        "value": message["content"],
    }


PAIRS = [*(chat[:2] for chat in CHATS), messages_of("{{ 1 }}", "a\u2028b")]
RECORDS = [{"messages": chat} for chat in PAIRS]
UNTIDY = [{"id": 7, "text": "a", "tools": None, **record} for record in RECORDS]
SPELLINGS = {
    "windows.jsonl": "\ufeff" + "\r\n \r\n".join(json.dumps(r, ensure_ascii=False) for r in UNTIDY),
    "list.json": json.dumps(RECORDS),
    "indented list.txt": json.dumps(RECORDS, indent=2),
    "chats.jsonl.txt": as_lines(RECORDS),
    "nulls.jsonl": each_message(lambda message: message | {"name": None, "tool_calls": None}),
    "upper case.jsonl": each_message(lambda message: message | {"role": message["role"].upper()}),
    "parts.jsonl": each_message(in_parts),
    "sharegpt.jsonl": each_message(as_sharegpt).replace('"messages"', '"conversations"'),
    "trl.jsonl": as_lines({"prompt": [q], "completion": [a]} for q, a in PAIRS),
    "trl's texts.jsonl": as_lines(
        {"prompt": q["content"], "completion": a["content"]} for q, a in PAIRS
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_file_as_people_save_it(name, tokenizer):
    plain = read(tokenizer, as_lines(RECORDS))
    assert tokenizer.decode(plain[-1].tokens) == "[user] {{ 1 }}<end>[assistant] a\u2028b<end>"
    np.testing.assert_equal(read(tokenizer, SPELLINGS[name], name), plain)


@pytest.mark.parametrize(
    "template", [PLAIN, TEMPLATES["the last turn thinks"][0]], ids=["plain", "thinks"]
)
def test_turns_beyond_the_length_cost_no_more_calls_of_the_template(
    template, tokenizer, monkeypatch
):
    tokenizer.chat_template, calls, apply = template, [], tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or apply(*a, **k)
    )

    def read_and_count(turns):
        calls.clear()
        record = {"messages": messages_of(*map(str, range(turns)))}
        return read(tokenizer, json.dumps(record), length=100), len(calls)

    np.testing.assert_equal(read_and_count(1000), read_and_count(20))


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


def with_answer(**changes):
    question, answer = messages_of("a", "b")
    return json.dumps({"messages": [question, answer | changes]})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "it is not JSON"),
        ("[" * 100_000, "it is not JSON"),
        ('{"text": "a"}', 'it must have "messages"'),
        ('{"messages": 5}', '"messages" must be a list'),
        ("[1]", "must be a JSON object"),
        ('{"messages": [{"content": "a"}]}', 'message 1: it must be an object with a "role"'),
        (json.dumps({"messages": messages_of("a")}), 'no message has the role "assistant"'),
        (with_answer(content=5), 'message 2: its "content" must be a text'),
        (with_answer(content=[{"type": "image"}]), "parts that are all texts"),
        (with_answer(content="\ud800"), "surrogates not allowed"),
        (with_answer(weight=0.5), '"weight" must be 0 or 1'),
        (with_answer(tool_calls=[{"function": CALL}]), "template leaves out a tool call"),
        (with_answer(tool_calls=[CALL | {"arguments": "{"}]), '"arguments" is not JSON'),
        (with_answer(tool_calls=[5]), 'a tool call must be an object with a "name"'),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_line_is_an_error_with_its_number(line, message, run_finetune):
    lines = CHAT_LINES.splitlines()
    Path("chats.jsonl").write_text("\n".join([*lines[:2], "", line, *lines]))
    with pytest.raises(SystemExit, match=f"^error: chats.jsonl, line 4[:,] [^\n]*{message}[^\n]*$"):
        run_finetune("chats.jsonl")
    assert not Path("runs").exists()


def test_a_line_in_another_encoding_is_named_too(run_finetune):
    Path("chats.jsonl").write_bytes('{}\r\n{}\r\n"é"'.encode("latin-1"))
    with pytest.raises(SystemExit, match="is not UTF-8, at line 3"):
        run_finetune("chats.jsonl")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "tiny has no chat template"),
        ("{{ messages.__class__.__name__ }}", "chat template failed.*unsafe"),
        ("{{ raise_exception('\x1b[2J') }}", r"chat template failed: \[2J"),
        (PLAIN.replace("in messages", "in messages[:1]"), "chat template leaves out message 2"),
        ("x" * 200 + PLAIN, "has 0 conversations with an answer to learn within --length 160"),
    ],
    ids=range(5),
)
def test_what_cannot_be_trained_is_refused(template, message, run_finetune, tiny):
    update_json(tiny / "tokenizer_config.json", chat_template=template)
    with pytest.raises(SystemExit, match=message):
        run_finetune("chats.jsonl")
