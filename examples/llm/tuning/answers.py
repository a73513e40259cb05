"""A model's chat template: the text for a conversation, and where in it the answers are."""

import json
import os
import re
from datetime import datetime
from typing import Any

import jinja2
import jinja2.ext
import jinja2.sandbox

from llm.pretrained import Pretrained

Messages = list[dict[str, Any]]
Span = tuple[int, int]  # Of characters.

# Lone surrogates, which no text that can be tokenized holds.
_OPEN, _CLOSE, _MARK = "\ud800", "\ud801", "\ud802"


class _Generation(jinja2.ext.Extension):
    """Some templates mark the answers, with `{% generation %}` and `{% endgeneration %}`."""

    tags = {"generation"}  # noqa: RUF012
    opening, closing = _OPEN, _CLOSE

    def parse(self, parser: Any) -> list[Any]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        before, after = (jinja2.nodes.Output([self.attr(name)]) for name in ("opening", "closing"))
        return [before, *body, after]


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def template_of(model: Pretrained) -> "Template | None":
    settings = model.settings_in("tokenizer_config.json")
    file = model.folder / "chat_template.jinja"
    source = file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (model.settings_in("special_tokens_map.json") | settings).items()
        if name.endswith("_token") and token is not None
    }
    return Template(source, special_tokens) if source else None


class Template:
    """It comes with a download, and so runs in Jinja's sandbox. A failure is a `ValueError`."""

    def __init__(self, source: str, special_tokens: dict[str, Any]) -> None:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        try:
            self._template = sandbox.from_string(source, special_tokens | helpers)
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template cannot be read: {error}") from None

    def _marked(self, messages: Messages, tools: Any, is_prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=is_prompt
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"the model's chat template failed: {error}") from None

    def prompt(self, messages: Messages) -> str:
        """The text after which the model writes its answer."""
        return re.sub(f"[{_OPEN}{_CLOSE}]", "", self._marked(messages, None, is_prompt=True))

    def with_answers(self, messages: Messages, tools: Any = None) -> tuple[str, list[Span]]:
        """The text, and the span of each of the assistant's messages with its closing tokens."""
        text = self._marked(messages, tools)
        if _OPEN not in text:
            turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
            return text, [self._answer(text, messages, tools, turn) for turn in turns]
        plain, spans = "", []
        for index, part in enumerate(re.split(f"[{_OPEN}{_CLOSE}]", text)):
            if index % 2:
                spans.append((len(plain), len(plain) + len(part)))
            plain += part
        return plain, spans

    def _answer(self, text: str, messages: Messages, tools: Any, turn: int) -> Span:
        """An answer runs from the end of its prompt to the end of the conversation so far.

        Some templates write a turn in another way once others follow it. Then those two texts are
        not how the whole begins, and a mark in the answer shows where it is.
        """

        def with_content(content: str) -> Messages:
            return [*messages[:turn], messages[turn] | {"content": content}, *messages[turn + 1 :]]

        def around_the_mark(marked: Messages) -> tuple[str, str]:
            before, mark, after = self._marked(marked, tools).partition(_MARK)
            if not mark:
                raise ValueError(f"the model's chat template leaves out message {turn + 1}")
            return before, after

        content = messages[turn].get("content", "")
        prompt = self._marked(messages[:turn], tools, is_prompt=True) if turn else _MARK
        if not text.startswith(prompt):
            before, _ = around_the_mark(with_content(_MARK))
            prompt = text[: _shared_length(before, text)]

        so_far = self._marked(messages[: turn + 1], tools)
        if text.startswith(so_far):
            return len(prompt), len(so_far)
        marked = with_content(content + _MARK)
        (_, closing), (_, rest) = around_the_mark(marked[: turn + 1]), around_the_mark(marked)
        return len(prompt), len(text) - len(rest) + _shared_length(closing, rest)
