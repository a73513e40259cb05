"""`vllm serve`, in its default graph mode, with a model that has been trained."""

import json

import pytest
import torch
import transformers

from benchmarks.serving import MODEL, complete, download, random_prompts, serving

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CHUNK = 256


def answer_of_transformers(path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    (tokens,) = model.generate(**prompt, do_sample=False, max_new_tokens=30)
    return tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_it_answers_reports_its_operators_and_compiles_only_for_powers_of_two(tmp_path):
    path = download(MODEL)
    options = f"--max-num-batched-tokens={CHUNK}", "--max-num-seqs=8"

    def compilations():
        return (tmp_path / "log.txt").read_text().count("Finished XLA compilation")

    with serving(path, tmp_path, *options, JAX_LOG_COMPILES="1") as client:
        request = {"messages": QUESTION, "temperature": 0, "max_tokens": 30}
        reply = client.post("/v1/chat/completions", json=request).raise_for_status().json()
        answer = reply["choices"][0]["message"]["content"]
        assert "Paris" in answer and answer == answer_of_transformers(path)

        sampled = request | {
            "temperature": 0.7,
            "top_k": 20,
            "top_p": 0.9,
            "repetition_penalty": 1.1,
        }
        choices = {"structured_outputs": {"choice": ["Lyon", "Nice"]}}
        reply = (
            client.post("/v1/chat/completions", json=sampled | choices).raise_for_status().json()
        )
        assert reply["choices"][0]["message"]["content"] in ("Lyon", "Nice")

        # A first chunk has its keys beside it, and a later one reads the cache.
        for length in [2**power for power in range(9)]:
            complete(client, random_prompts(1, length), 3)
            complete(client, random_prompts(1, CHUNK + length), 3)
        before = compilations()
        for length in (3, 7, 11, 29, 45, 100, 131, 255, 259, 277, 333, 511, 700, 1500):
            complete(client, random_prompts(1, length), 3)
        assert compilations() == before > 0

    report = json.loads((tmp_path / "report.json").read_text())
    assert report["warnings"] == []
    assert {row["name"] for row in report["operators"]} >= {
        "npu_fused_infer_attention_score",
        "_npu_reshape_and_cache",
        "_npu_rotary_embedding",
        "npu_add_rms_norm",
        "npu_swiglu",
    }
