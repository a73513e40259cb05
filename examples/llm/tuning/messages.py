"""From the ways in which people spell a conversation to the one that chat templates take."""

import json
from typing import Any, NamedTuple

from llm.chat import Message
from llm.tuning.records import Record, at, without_nulls

ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
# Other names for those, which are mostly ShareGPT's.
_ALIASES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ALIASES |= dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai"], "assistant")


class Dialogue(NamedTuple):
    messages: list[Message]
    learned: list[int]  # The places of the answers that the model is to learn.
    tools: list[Any] | None


def dialogue_of(record: Record) -> Dialogue:
    if "messages" in record:
        context, rest = [], _list(record, "messages")
    elif "conversations" in record:
        system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
        context, rest = system, _list(record, "conversations")
    elif "prompt" in record and "completion" in record:
        # As in TRL, answers within the prompt are not learned.
        context = _as_messages(record["prompt"], "user")
        rest = _as_messages(record["completion"], "assistant")
    else:
        raise ValueError(
            'it must have "messages", "conversations", or a "prompt" and a "completion",'
            ' unless all the records have a "text"'
        )

    messages, learned = [], []
    for turn, given in enumerate([*context, *rest]):
        with at(f"message {turn + 1}"):
            message = _message(given)
            weight = message.pop("weight", 1)
            if weight not in (0, 1):
                raise ValueError(f'its "weight" must be 0 or 1, and is {weight!r}')
        if message["role"] == "assistant" and weight and turn >= len(context):
            learned.append(turn)
        messages.append(message)
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError('no message has the role "assistant", so there is nothing to learn')
    return Dialogue(messages, learned, _list(record, "tools") or None)


def _parsed(value: Any, name: str) -> Any:
    """Tables and OpenAI's API hold some values as strings of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f'the string in "{name}" is not JSON: {error}') from None


def _list(record: Record, name: str) -> list[Any]:
    value = _parsed(record.get(name) or [], name) or []
    if not isinstance(value, list):
        raise ValueError(f'its "{name}" must be a list')
    return value


def _as_messages(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _message(given: Any) -> Message:
    message = without_nulls(given) if isinstance(given, dict) else {}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if not isinstance(role, str):
        raise ValueError('it must be an object with a "role"')
    role = role.strip().lower()

    calls = _list(message, "tool_calls")
    message.pop("tool_calls", None)
    if role == "function_call":  # ShareGPT's spelling of a call.
        parsed = _parsed(content, "value")
        role, content, calls = "assistant", "", parsed if isinstance(parsed, list) else [parsed]
    elif "function_call" in message:  # OpenAI's older one.
        calls = [*calls, message.pop("function_call")]
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    text = "" if calls and content is None else _text(content)
    return {"role": _ALIASES.get(role, role), "content": text, **message}


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('its "content" must be a text, or a list of parts that are all texts')
    return "".join(texts)  # type: ignore[arg-type]


def _call(given: Any) -> dict[str, Any]:
    call = without_nulls(given) if isinstance(given, dict) else {}
    if "function" not in call:
        function = {key: call.pop(key) for key in ("name", "arguments") if key in call}
        call = {"type": "function", **call, "function": function}
    function = call["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError('a tool call must be an object with a "name"')
    arguments = _parsed(function.get("arguments") or {}, "arguments")
    return call | {"function": function | {"arguments": arguments}}
