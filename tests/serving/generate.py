"""Runs vLLM on a saved model, as a user's script would. It knows nothing of the stand-in."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    llm = LLM(str(folder), skip_tokenizer_init=True, **job["options"])
    greedy = SamplingParams(
        temperature=0, max_tokens=8, logprobs=5, ignore_eos=True, detokenize=False
    )
    results = []
    for number, batch in enumerate(job["batches"]):
        print(f"Batch {number} begins.", flush=True)
        for request in llm.generate([{"prompt_token_ids": prompt} for prompt in batch], greedy):
            (answer,) = request.outputs
            steps = [
                [[token, top.logprob] for token, top in step.items()] for step in answer.logprobs
            ]
            results.append(
                {"tokens": answer.token_ids, "top": steps, "cached": request.num_cached_tokens}
            )
    (folder / "results.json").write_text(json.dumps(results))
