"""Answers with a pretrained model, as its own template and settings for generation say."""

import dataclasses
import signal
from collections.abc import Iterator
from typing import Any

from transformers import GenerationConfig

from common import command
from llm import decoding
from llm.pretrained import Pretrained
from llm.sampling import Sampling
from llm.streaming import stream

Message = dict[str, Any]

# Settings for generation that would change an answer in transformers.
_NOT_APPLIED = [
    *("num_beams", "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"),
    *("min_length", "min_new_tokens"),
]


def templated(tokenizer: Any, messages: list[Message], **options: Any) -> Any:
    # A template is a program that came with the download, and may fail in any way.
    with command.blaming("the model's chat template failed"):
        return tokenizer.apply_chat_template(messages, **options)


def sampling_of(theirs: GenerationConfig, **chosen: Any) -> Sampling:
    """Each setting is the one that the user has `chosen`, or else the model's, or else ours."""
    for name in _NOT_APPLIED:
        value = getattr(theirs, name)
        if value and value != {"num_beams": 1, "typical_p": 1}.get(name):
            command.note(f"The model's {name} is not applied.")
    models = {field.name: getattr(theirs, field.name) for field in dataclasses.fields(Sampling)}
    if theirs.do_sample is False:
        models["temperature"] = 0
    given = {name: value for name, value in [*models.items(), *chosen.items()] if value is not None}
    top_k = given.pop("top_k", Sampling.top_k)
    return Sampling(top_k=max(top_k, 0), **{name: float(value) for name, value in given.items()})


def prompt_tokens(model: Pretrained, messages: list[Message]) -> list[int]:
    """By the model's chat template. If it has none, the last message is a text to continue."""
    text = messages[-1]["content"]
    text.encode("utf-8")  # Input in another encoding fails here, with a plain message.
    if model.tokenizer.chat_template:
        tokens = templated(model.tokenizer, messages, add_generation_prompt=True)["input_ids"]
    else:
        tokens = model.tokenizer.encode(text)
    model.check_token(max(tokens, default=0))
    return tokens


def check_length(model: Pretrained, tokens: list[int], name: str) -> None:
    if not 0 < len(tokens) < model.most_tokens:
        rule = f"the model takes 1 to {model.most_tokens - 1}"
        raise ValueError(f"{name} has {len(tokens)} tokens, and {rule}")


class Conversation:
    """The cache is kept, so a turn reads only what is new."""

    def __init__(self, model: Pretrained, sequences: decoding.Sequences, rules: decoding.Rules):
        self.model, self.sequences, self.rules = model, sequences, rules
        self.messages: list[Message] = []

    def answer(self, question: str) -> None:
        """Prints the answer, which Ctrl-C cuts short."""
        messages = [*self.messages, {"role": "user", "content": question}]
        check_length(self.model, prompt_tokens(self.model, messages[-1:]), "the message")
        prompt = prompt_tokens(self.model, messages)
        room_to_answer = min(self.rules.most_new_tokens, self.rules.context // 2)
        while len(messages) > 1 and len(prompt) + room_to_answer > self.rules.context:
            command.note("The model's context is full, so it forgets the oldest turn.")
            del messages[:2]
            prompt = prompt_tokens(self.model, messages)

        (answer,) = stream(self._until_interrupted(prompt), self.model.tokenizer, [""])
        self.messages = [*messages, {"role": "assistant", "content": answer}]

    def _until_interrupted(self, prompt: list[int]) -> Iterator[decoding.Event]:
        # In the middle of a step, the cache has been given to JAX and has not come back.
        with command.held_back(signal.SIGINT) as interrupts:
            for event in decoding.generate(self.sequences, [prompt], self.rules, keeps_pages=True):
                yield (0, None) if interrupts else event
                if interrupts:
                    break
