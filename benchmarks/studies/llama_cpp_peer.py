"""llama.cpp on the benchmark's model. It needs the optional `gguf` and `llama-cpp-python`."""

import ctypes
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks.studies.language_model import Settings
from llm.config import head_dim_of

# Its names for Hugging Face's modules.
_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_SILENT = llama_cpp.llama_log_callback(lambda level, text, data: None)


def _write(path: Path, settings: Settings, tensors: dict[str, np.ndarray], kind: str) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(settings.vocab_size)
    writer.add_context_length(8192)
    writer.add_block_count(settings.num_hidden_layers)
    writer.add_embedding_length(settings.hidden_size)
    writer.add_feed_forward_length(settings.intermediate_size)
    writer.add_head_count(settings.num_attention_heads)
    writer.add_head_count_kv(settings.num_key_value_heads or settings.num_attention_heads)
    writer.add_layer_norm_rms_eps(1e-6)

    names = {"model.embed_tokens.weight": "token_embd", "model.norm.weight": "output_norm"}
    for layer in range(settings.num_hidden_layers):
        for theirs, its in _MODULES.items():
            names[f"model.layers.{layer}.{theirs}.weight"] = f"blk.{layer}.{its}"
    for name, tensor in tensors.items():
        if names[name].endswith(("attn_q", "attn_k")):  # It turns neighbours, and not halves.
            halves = tensor.reshape(-1, 2, head_dim_of(settings) // 2, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        stored_as = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        data = gguf.quantize(tensor, stored_as)
        writer.add_tensor(f"{names[name]}.weight", data, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(
    settings: Settings, tensors: dict[str, np.ndarray], kind: str, threads: int, flash: bool
) -> Callable[[int, Sequence[int]], np.ndarray]:
    """A function that keeps so many tokens of its cache, reads more, and gives the next scores."""
    llama_cpp.llama_log_set(_SILENT, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        _write(path, settings, tensors, kind)
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.flash_attn_type = 1024, int(flash)
    options.n_threads = options.n_threads_batch = threads
    context = llama_cpp.llama_init_from_model(model, options)

    def read(kept: int, tokens: Sequence[int]) -> np.ndarray:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, kept, -1)
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(
            context, llama_cpp.llama_batch_get_one(array, len(array))
        ):
            raise RuntimeError(f"llama.cpp failed to decode, with status {status}")
        scores = llama_cpp.llama_get_logits_ith(context, -1)
        return np.ctypeslib.as_array(scores, [settings.vocab_size]).copy()

    return read
