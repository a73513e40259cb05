"""Answers prompts with a Llama, Mistral, Qwen or Gemma 3 model, and streams the answers."""

import argparse
import math
import sys
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from common import corpus
from llm import decoding
from llm.llama import Params
from llm.pretrained import Pretrained
from llm.tuning import answers as chat
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import npujax


def with_int8_weights(params: Params) -> Params:
    """Each output of a linear layer gets a scale. The embedding and any experts are left alone."""

    def quantized(tree: Any) -> Any:
        if isinstance(tree, list):
            return [quantized(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        if "weight" not in tree:
            return {name: quantized(item) for name, item in tree.items()}
        weight, scale = npujax.quantize(tree["weight"], jnp.int8, block=(1, None))
        return tree | {"weight": weight.T, "scale": scale.T}

    return quantized(params | {"head": {"weight": params.get("head", params["embedding"])}})


def prompt_tokens(model: Pretrained, tokenizer: Tokenizer, prompt: str) -> list[int]:
    """As a user's message if the model has a chat template, and otherwise as text to continue."""
    prompt.encode("utf-8")  # An argument in another encoding fails here, with a plain message.
    template = chat.template_of(model)
    if template is None:
        return tokenizer.encode(prompt).ids
    text = template.prompt([{"role": "user", "content": prompt}])
    return tokenizer.encode(text, add_special_tokens=False).ids


def stream(
    events: Iterable[tuple[int, int | None]], tokenizer: Tokenizer, headings: list[str]
) -> None:
    """Prints the first answer as it comes, and each later one once those before it have ended."""
    decoders = [DecodeStream(skip_special_tokens=True) for _ in headings]
    unprinted, has_ended, current = list(headings), [False] * len(headings), 0
    for sequence, token in events:
        has_ended[sequence] = token is None
        unprinted[sequence] += (
            "\n" if token is None else decoders[sequence].step(tokenizer, token) or ""
        )
        while current < len(headings):
            print(corpus.printable(unprinted[current]), end="", flush=True)
            unprinted[current] = ""
            if not has_ended[current]:
                break
            current += 1


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, usual = parser.add_argument, decoding.Sampling()
    add("prompts", nargs="*", default=["Why is the sky blue?"], help="they run as one batch")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a hub's name")
    add("--weights", choices=("bfloat16", "float32", "int8"), default="bfloat16")
    add("--tokens", type=int, default=256, help="the most in an answer")
    add("--temperature", type=float, default=usual.temperature, help="0 takes the likeliest token")
    add("--top-k", type=int, default=usual.top_k, help="draw from at most so many tokens")
    add("--top-p", type=float, default=usual.top_p, help="and from this much of their probability")
    add("--seed", type=int, default=usual.seed)
    args = parser.parse_args()
    bounds = {"tokens": (1, math.inf), "temperature": (0, 1e6), "top_k": (1, math.inf)}
    for name, (least, most) in (bounds | {"top_p": (0, 1), "seed": (0, 2**32 - 1)}).items():
        if not least <= (value := getattr(args, name)) <= most:
            parser.error(f"--{name.replace('_', '-')} must be from {least} to {most}, got {value}")
    return args


def answer(args: argparse.Namespace) -> None:
    model = Pretrained(args.model)
    tokenizer = model.tokenizer()
    prompts = [prompt_tokens(model, tokenizer, prompt) for prompt in args.prompts]
    context = model.most_tokens
    vocabulary = model.layout["embedding"].shape[0]
    for number, tokens in enumerate(prompts, 1):
        if not 0 < len(tokens) < context:
            rule = f"the model takes 1 to {context - 1}"
            raise ValueError(f"prompt {number} has {len(tokens)} tokens, and {rule}")
        if max(tokens) >= vocabulary:
            raise ValueError(f"the tokenizer gave token {max(tokens)}; the model has {vocabulary}")

    params = model.load(jnp.float32 if args.weights == "float32" else jnp.bfloat16)
    if args.weights == "int8":
        params = with_int8_weights(params)
    longest = [min(len(tokens) + args.tokens, context) for tokens in prompts]
    sampling = decoding.Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    events = decoding.generate(
        model.config, params, prompts, longest, sampling, model.stop_tokens()
    )
    headings = [f"\n> {prompt}\n" for prompt in args.prompts] if len(prompts) > 1 else [""]
    stream(events, tokenizer, headings)


def main() -> None:
    try:
        answer(parse())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
