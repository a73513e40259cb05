"""Chats with a Llama, Mistral, Qwen or Gemma 3 model, or answers prompts with it."""

if __name__ == "__main__":
    from llm import startup

    startup.prepare()

import argparse
import sys
from dataclasses import dataclass

import jax.numpy as jnp

from common import command
from llm import chat, decoding, llama
from llm.layout import BITS
from llm.pretrained import Pretrained
from llm.streaming import stream

QUESTION = "Why is the sky blue?"


@dataclass(frozen=True)
class Settings:
    prompts: list[str]
    model: str
    weights: str
    tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int


def parse() -> Settings:
    temperature = command.number(float, lambda value: 0 <= value <= 1e6, "from 0 to 1000000")
    share = command.number(float, lambda value: 0 <= value <= 1, "from 0 to 1")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", help="they run as one batch; default: standard input")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a hub's name")
    add("--weights", choices=("bfloat16", "float32", *BITS), default="bfloat16")
    add("--tokens", type=command.COUNT, default=256, help="the most in an answer")
    add("--temperature", type=temperature, help="0 takes the likeliest token")
    add("--top-k", type=command.COUNT, help="draw from at most so many tokens")
    add("--top-p", type=share, help="and from this much of their probability")
    add("--seed", type=command.SEED, default=0)
    return Settings(**vars(parser.parse_args()))


def load(model: Pretrained, kind: str) -> llama.Weights:
    dtype, bits = jnp.float32 if kind == "float32" else jnp.bfloat16, BITS.get(kind)
    return llama.for_generation(model.load(dtype, bits), bits)


def answer(model: Pretrained, kind: str, rules: decoding.Rules, texts: list[str]) -> None:
    prompts = [chat.prompt_tokens(model, [{"role": "user", "content": text}]) for text in texts]
    for number, prompt in enumerate(prompts, 1):
        chat.check_length(model, prompt, f"prompt {number}")
    sequences = decoding.Sequences(model.config, load(model, kind), len(prompts))
    headings = [f"\n> {text}\n" for text in texts] if len(texts) > 1 else [""]
    stream(decoding.generate(sequences, prompts, rules), model.tokenizer, headings)


def converse(model: Pretrained, kind: str, rules: decoding.Rules) -> None:
    import readline  # noqa: F401  # With it, `input` has a history and lets a line be edited.

    sequences = decoding.Sequences(model.config, load(model, kind), 1)
    conversation = chat.Conversation(model, sequences, rules)
    command.note("Type a message. Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
    while True:
        try:
            if question := input("\n> ").strip():
                conversation.answer(question)
        except ValueError as error:
            command.note(f"error: {error}")
        except EOFError:
            print()
            return


def piped_prompt() -> str:
    text = sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n")
    return text.rstrip("\n") if text.strip() else QUESTION


@command.plain_exits()
def main() -> None:
    settings = parse()
    model = Pretrained(settings.model)
    sampling = chat.sampling_of(
        model.generation_config(),
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
    )
    stop_tokens, context = model.stop_tokens(), model.most_tokens
    rules = decoding.Rules(sampling, settings.seed, stop_tokens, settings.tokens, context)
    if not settings.prompts and sys.stdin.isatty():
        converse(model, settings.weights, rules)
    else:
        answer(model, settings.weights, rules, settings.prompts or [piped_prompt()])


if __name__ == "__main__":
    main()
