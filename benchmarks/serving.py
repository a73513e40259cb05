"""Times `vllm serve` on the stand-in, beside transformers on the CPU. Run `make bench-vllm`."""

import argparse
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import torch
import transformers
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SECONDS_TO_START = 900
_SHORT_PROMPT, _LONG_PROMPT, _ANSWER, _REQUESTS = 16, 512, 64, 16


def download(name: str) -> str:
    return snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"])


def environment(home: Path) -> dict[str, str]:
    """With these vLLM reaches for no other host, and writes its logs and settings under `home`."""
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | quiet | loopback | {"HOME": str(home), "JAX_PLATFORMS": "cpu"}


@contextmanager
def stopping(
    command: Sequence[Any], log: Path, variables: dict[str, str]
) -> Iterator[subprocess.Popen]:
    """Starts a process. Afterwards it is asked to end, and then none of its children is left."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def serving(model: str, folder: Path, *options: str, **variables: str) -> Iterator[httpx.Client]:
    """A client of a server on loopback, which leaves `log.txt` and `report.json` in `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    stand_in = "-m", "npujax.torch", "--memory", "2G", "--report-json", folder / "report.json"
    serve = Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1"
    command = sys.executable, *stand_in, *serve, "--port", str(port), *options
    log, deadline = folder / "log.txt", time.monotonic() + _SECONDS_TO_START
    with (
        stopping(command, log, environment(folder) | variables) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        while not _answers(client):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text()}")
            time.sleep(0.5)
        yield client


def _answers(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def random_prompts(count: int, length: int) -> list[list[int]]:
    """New ones each time, so that the prefix cache never has them."""
    return [random.choices(range(100, 9000), k=length) for _ in range(count)]


def complete(client: httpx.Client, prompts: list[list[int]], new_tokens: int) -> None:
    request = {"prompt": prompts, "max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    client.post("/v1/completions", json=request).raise_for_status()


def _tokens_a_second(generate: Callable[[list[list[int]], int], Any]) -> dict[str, float]:
    def seconds(count: int, length: int, new_tokens: int) -> float:
        times = []
        for _ in range(4):
            prompts, start = random_prompts(count, length), time.perf_counter()
            generate(prompts, new_tokens)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])  # The first compiles.

    return {
        "one answer": _ANSWER / seconds(1, _SHORT_PROMPT, _ANSWER),
        f"{_REQUESTS} answers at once": _REQUESTS
        * _ANSWER
        / seconds(_REQUESTS, _SHORT_PROMPT, _ANSWER),
        f"a prompt of {_LONG_PROMPT} tokens": _LONG_PROMPT / seconds(1, _LONG_PROMPT, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to vllm serve.")
    parser.add_argument("--model", default=MODEL, help="a hub's name")
    args, options = parser.parse_known_args()
    path = download(args.model)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        with serving(path, Path(folder), *options) as client:
            print(f"The server started in {time.perf_counter() - start:.0f} seconds.")
            served = _tokens_a_second(lambda prompts, count: complete(client, prompts, count))
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)

    def by_transformers(prompts: list[list[int]], count: int) -> None:
        tokens = torch.tensor(prompts)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **lengths)

    peer = _tokens_a_second(by_transformers)
    print("| tokens a second | vllm-ascend on the stand-in | transformers | ratio |")
    print("|---|---|---|---|")
    for case, ours in served.items():
        print(f"| {case} | {ours:.1f} | {peer[case]:.1f} | {ours / peer[case]:.2f} |")


if __name__ == "__main__":
    main()
