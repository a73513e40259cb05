"""Which of a conversation's tokens are the assistant's, in whatever way its template writes it."""

import os
import re
from typing import Any

import numpy as np

from llm.chat import Message, templated
from llm.tuning.messages import Dialogue

_MARK = "MARK5f0c93d7"  # No template escapes or strips it.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


def tokenized(tokenizer: Any, dialogue: Dialogue, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `most` tokens, and whether each belongs to an answer that is to be learned."""
    written = _Written(tokenizer, dialogue)
    written.check_calls()
    encoding = tokenizer(
        written.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    tokens = np.array(encoding["input_ids"][:most], np.int32)
    # A token belongs where it ends, since an answer's first may begin with the prompt's last space.
    ends = np.array([end for _, end in encoding["offset_mapping"][:most]], int)

    has_tags = _GENERATION_TAG.search(tokenizer.get_chat_template(tools=dialogue.tools))
    answers = [i for i, message in enumerate(dialogue.messages) if message["role"] == "assistant"]
    # A template's own tags say where the answers are. Only those not to be learned must be found.
    sought = sorted(set(answers) - set(dialogue.learned)) if has_tags else dialogue.learned
    is_found = np.zeros(len(tokens), bool)
    for turn in sought:
        answer_start = written.end_of(turn, with_prompt=not has_tags)
        if len(tokens) == most and answer_start >= ends[-1]:
            break
        answer_end = written.end_of(turn + 1)
        if answer_end <= answer_start:
            raise ValueError(f"the model's chat template leaves out message {turn + 1}")
        is_found |= (answer_start < ends) & (ends <= answer_end)
    if not has_tags:
        return tokens, is_found

    options = {"return_assistant_tokens_mask": True, "tokenizer_kwargs": {"verbose": False}}
    tagged = templated(tokenizer, dialogue.messages, tools=dialogue.tools, **options)
    return tokens, np.array(tagged["assistant_masks"][:most], bool) & ~is_found


class _Written:
    """A conversation as its template writes it."""

    def __init__(self, tokenizer: Any, dialogue: Dialogue) -> None:
        self.tokenizer, self.messages, self.tools = tokenizer, dialogue.messages, dialogue.tools
        self.text = self._text(self.messages)

    def _text(self, messages: list[Message], with_prompt: bool = False) -> str:
        options = {"tools": self.tools, "add_generation_prompt": with_prompt}
        return templated(self.tokenizer, messages, tokenize=False, **options)

    def check_calls(self) -> None:
        """A template that knows nothing of tools would turn a call into an empty answer."""
        calls = sum(len(message.get("tool_calls", ())) for message in self.messages)
        if calls and self._text([*map(_with_marked_calls, self.messages)]).count(_MARK) < calls:
            raise ValueError("the model's chat template leaves out a tool call")

    def end_of(self, count: int, with_prompt: bool = False) -> int:
        """Where the first `count` messages end in the text, or the prompt that follows them.

        Mostly the text begins with what the template writes for those alone. But some write a turn
        in another way once others follow it, as Mistral's moves the tools to the last question.
        Then a mark in the last of the messages shows the same place in both texts.
        """
        if count == 0:
            return self._start_of_content() if with_prompt else 0
        beginning = self._text(self.messages[:count], with_prompt)
        if self.text.startswith(beginning):
            return len(beginning)

        marked = [*self.messages]
        marked[count - 1] = _marked(marked[count - 1])
        _, has_mark, closing = self._text(marked[:count], with_prompt).rpartition(_MARK)
        _, _, rest = self._text(marked).rpartition(_MARK)
        if not (has_mark and self.text.endswith(rest)):
            raise ValueError(f"the model's chat template leaves out or moves message {count}")
        place_of_mark = len(self.text) - len(rest)
        return place_of_mark + _shared_length(closing, rest)

    def _start_of_content(self) -> int:
        """Of the first message. transformers writes no prompt that follows nothing."""
        first = self.messages[0] | {"content": _MARK}
        opening, _, _ = self._text([first, *self.messages[1:]]).partition(_MARK)
        return _shared_length(opening, self.text)


def _marked(message: Message) -> Message:
    """Some templates write no content for a message that calls tools."""
    if "tool_calls" in message:
        return _with_marked_calls(message)
    return message | {"content": message["content"] + _MARK}


def _with_marked_calls(message: Message) -> Message:
    def marked(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"name": call["function"]["name"] + _MARK}}

    calls = [marked(call) for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
