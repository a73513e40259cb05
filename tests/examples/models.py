"""Tiny models and tokenizers in Hugging Face's folders, and transformers' view of them."""

import json
import re
from pydoc_data.topics import topics

import tokenizers
import torch

TEXT = topics["formatstrings"]
SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 5, "sliding_window": 7}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 2.0}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "pad_token_id": 3}),
    "llama 3": ("llama", {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
    "qwen3": ("qwen3", {"head_dim": 12, "rms_norm_eps": 0.01}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3_moe, sparse": ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}),
    "qwen2.5": ("qwen2", QWEN_WINDOW | {"rope_parameters": YARN | {"rope_theta": 50.0}}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 6}),
    "gemma 3": ("gemma3_text", GEMMA | {"attn_logit_softcapping": 0.5}),
}


PROMPT = "{% if add_generation_prompt %}[assistant] {% endif %}"
PLAIN = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<end>{% endfor %}" + PROMPT
TAGGED = (
    "{% for m in messages %}[{{ m.role }}] {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}" + PROMPT
)


def new_model(kind, **options):
    import transformers  # Its models are slow to import, and `make test` collects this file too.

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def save_model(name, folder, template=None, **saving):
    kind, options = MODELS[name]
    model = new_model(kind, **options)
    for param in model.parameters():  # Biases start at 0 and norms at 1, which would hide them.
        param.data += 0.1 * torch.randn_like(param)
    model.save_pretrained(folder, **saving)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], SIZES["vocab_size"], show_progress=False)
    save_tokenizer(tokenizer, folder, chat_template=template)
    return model


def save_tokenizer(tokenizer, folder, **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def llama_2_tokenizer(*words):
    """Of SentencePiece's kind: it puts a space before a text, and has bytes for what it lacks."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["▁", "a", "b", "▁a", "▁b", "ab", "▁ab", "▁▁", *words]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("a", "b"), ("▁", "▁")]
    numbers = {name: number for number, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges, byte_fallback=True))
    tokenizer.add_special_tokens(names[:3])
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return tokenizer


def update_json(path, **changes):
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(stored | changes))


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def held_out_losses(printed):
    return [float(loss) for loss in re.findall(r": +([\d.]+) nats", printed.out)]


def messages_of(*contents):
    roles = "user", "assistant"
    return [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]


_WORDS = TEXT.split()
CHATS = [
    messages_of(*(" ".join(_WORDS[9 * i + j :][: 1 + (i + j) % 4]) for j in range(2 + i % 2 * 2)))
    for i in range(12)
]


def as_lines(records):
    return "\n".join(map(json.dumps, records))


CHAT_LINES = as_lines({"messages": messages} for messages in CHATS)


def loss_in_transformers(theirs, folder, chats, template=TAGGED, tools=None):
    """Each conversation by itself, with transformers' own mask from a template that has tags."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"return_assistant_tokens_mask": True, "return_tensors": "pt", "tools": tools}
    total = count = 0
    for messages in chats:
        batch = tokenizer.apply_chat_template(messages, chat_template=template, **options)
        labels = batch["input_ids"].masked_fill(batch["assistant_masks"] == 0, -100)
        answers = batch["assistant_masks"].sum()
        total = total + answers * theirs(batch["input_ids"], labels=labels).loss
        count += answers
    return total / count


def load_in_transformers(folder):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def share_of_scale(got, exact):
    return ((got - exact).abs().max() / exact.abs().max()).item()


def greedy_in_transformers(model, prompt, count, **options):
    options |= {"do_sample": False, "max_new_tokens": count, "eos_token_id": [], "pad_token_id": 0}
    tokens = torch.tensor([prompt])
    result = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return result[0, len(prompt) :].tolist()
