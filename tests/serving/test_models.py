"""vllm-ascend gives the tokens and the log-probabilities of transformers in float32."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.serving import environment, stopping
from tests.serving import models

PAGE, CHUNK = 128, 160
OPTIONS = {"max_model_len": 512, "max_num_batched_tokens": CHUNK, "max_num_seqs": 4}
EAGER = {"enforce_eager": True}
# In units of a dtype's epsilon. The logits are about 1, and pass through some twenty roundings.
TOLERANCE = 8
ATTENTION = {"npu_fused_infer_attention_score", "_npu_reshape_and_cache"}
EXPERTS = {"npu_moe_gating_top_k", "npu_moe_init_routing_v2", "npu_grouped_matmul"}
LATENT = {"npu_kv_rmsnorm_rope_cache", "npu_paged_cache_load", "npu_fused_infer_attention_score_v2"}


def batches():
    """The first prompt takes two chunks, and the third crosses a page while it is answered."""
    generator = random.Random(0)

    def tokens(count):
        return [generator.randrange(2, models.VOCABULARY) for _ in range(count)]

    prefix = tokens(2 * PAGE + 4)
    return [[prefix + tokens(5), tokens(3), tokens(PAGE - 3)], [prefix + tokens(40), tokens(1)]]


def generate(folder, model, dtype, options, batches, **variables):
    """Each prompt's results, what vLLM printed, and the names of the operators that it called."""
    model.save_pretrained(folder)
    job = {"options": OPTIONS | options | {"dtype": dtype}, "batches": batches}
    (folder / "job.json").write_text(json.dumps(job))
    report_file, log = folder / "report.json", folder / "log.txt"
    stand_in = "-m", "npujax.torch", "--strict", "--memory", "1G", "--report-json", report_file
    command = sys.executable, *stand_in, Path(__file__).with_name("generate.py"), folder
    with stopping(command, log, environment(folder) | variables) as process:
        try:
            process.wait(600)
        except subprocess.TimeoutExpired:
            pytest.fail(log.read_text())
    if process.returncode:
        # The engine's error is the cause, and comes hundreds of lines before the script's.
        logged = [line for line in log.read_text().splitlines() if " ERROR " in line]
        pytest.fail("\n".join([log.read_text(), "The last errors:", *logged[-8:]]), pytrace=False)
    report = json.loads(report_file.read_text())
    assert report["warnings"] == []
    operators = {row["name"] for row in report["operators"]}
    return json.loads((folder / "results.json").read_text()), log.read_text(), operators


def check(folder, name, dtype, options, **variables):
    model = models.build(name, getattr(torch, dtype))
    results, log, operators = generate(folder, model, dtype, options, batches(), **variables)
    tolerance = TOLERANCE * torch.finfo(getattr(torch, dtype)).eps
    prompts = [prompt for batch in batches() for prompt in batch]
    assert [result["cached"] for result in results] == [0, 0, 0, 2 * PAGE, 0]
    assert ("Replaying aclgraph" in log) == ("enforce_eager" not in options)

    steps, same_tokens = 0, 0
    for prompt, result in zip(prompts, results, strict=True):
        expected, margins = models.scores(model, prompt + result["tokens"])
        answer = zip(result["tokens"], result["top"], strict=True)
        for position, (token, top) in enumerate(answer, len(prompt) - 1):
            steps += 1
            if margins[position] < tolerance / 2:
                continue
            tokens, got = map(list, zip(*top, strict=True))
            assert got == pytest.approx(expected[position, tokens].tolist(), abs=tolerance)
            # Another token is allowed only where 16 bits cannot tell it from the best.
            assert expected[position, token] >= expected[position].max() - tolerance
            same_tokens += token == expected[position].argmax()
    print(f"{same_tokens} of {steps} tokens are transformers'")
    assert steps == 8 * len(prompts) and same_tokens >= 0.8 * steps
    return operators


def test_qwen3_in_the_default_graph_mode(tmp_path):
    # Services for continuous integration set `CI`, which makes PyTorch's compiler stricter.
    operators = check(tmp_path, "qwen3", "bfloat16", {}, CI="true")
    assert operators >= ATTENTION | {"_npu_rotary_embedding", "npu_add_rms_norm", "npu_swiglu"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_dense_model(name, dtype, tmp_path):
    assert check(tmp_path, name, dtype, EAGER) >= ATTENTION


@pytest.mark.slow
@pytest.mark.parametrize("options", [EAGER, {}], ids=["eager", "graphs"])
def test_qwen3_moe(options, tmp_path):
    assert check(tmp_path, "qwen3-moe", "bfloat16", options) >= EXPERTS


@pytest.mark.slow
@pytest.mark.parametrize("options", [EAGER, {}], ids=["eager", "graphs"])
def test_deepseek_v3(options, tmp_path):
    assert check(tmp_path, "deepseek-v3", "bfloat16", options) >= EXPERTS | LATENT


@pytest.mark.slow
@pytest.mark.parametrize("options", [EAGER, {}], ids=["eager", "graphs"])
def test_qwen3_on_two_ranks(options, tmp_path):
    check(tmp_path, "qwen3", "float16", options | {"tensor_parallel_size": 2})
    report = json.loads((tmp_path / "report.json").read_text())
    assert all(row["ranks"] == [0, 1] for row in report["operators"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_with_all_of_its_triton_kernels(name, tmp_path):
    operators = check(tmp_path, name, "bfloat16", {}, TRITON_INTERPRET="1")
    assert "_npu_rotary_embedding" not in operators


@pytest.mark.slow
def test_with_one_graph_for_each_step_of_decoding(tmp_path):
    check(
        tmp_path, "llama", "float16", {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3"])
def test_new_numbers_of_tokens_and_of_requests_compile_nothing(name, tmp_path):
    chunk, generator = 256, random.Random(0)
    # Each is a number of prompts and their length. One that is longer than a chunk reads the cache.
    powers = [(1, 2**power) for power in range(9)] + [(1, chunk + 2**power) for power in range(8)]
    powers += [(count, 4) for count in (2, 4, 8, 16)]
    others = [(1, length) for length in (3, 7, 29, 100, 131, 259, 333)]
    others += [(count, 4) for count in (3, 5, 7, 11)]
    prompts = [
        [generator.choices(range(2, models.VOCABULARY), k=length) for _ in range(count)]
        for count, length in powers + others
    ]
    options = EAGER | {"max_num_batched_tokens": chunk, "max_num_seqs": 16}
    # In one process, all of a batch's prompts reach the engine before its first step.
    variables = {"JAX_LOG_COMPILES": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    model = models.build(name, torch.bfloat16)
    _, log, _ = generate(tmp_path, model, "bfloat16", options, prompts, **variables)
    before, after = log.split(f"Batch {len(powers)} begins.")
    assert "Finished XLA compilation" in before and "Finished XLA compilation" not in after


ON_IMPORT = """
import sys, torch, vllm
print("npujax.torch._vllm" in sys.modules, torch.npu.mem_get_info()[1])
import vllm_ascend.utils
print("npujax.torch._vllm" in sys.modules, torch.npu.mem_get_info()[1])
torch.ops._C_ascend.mla_preprocess
"""


@pytest.mark.slow
def test_what_importing_vllm_ascend_changes(tmp_path):
    (tmp_path / "script.py").write_text(ON_IMPORT)
    command = sys.executable, "-m", "npujax.torch", tmp_path / "script.py"
    done = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    lines = done.stdout.splitlines()
    host = torch.npu.mem_get_info()[1]
    assert f"False {host}" in lines and f"True {min(host // 8, 2**32)}" in lines
    assert "the npujax stand-in has no torch.ops._C_ascend.mla_preprocess" in done.stderr
