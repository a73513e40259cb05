"""Reads and writes the folders in which Hugging Face keeps models."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from tokenizers import AddedToken, Tokenizer

from llm import lora
from llm.config import Stored, completed, config_of, layout_of
from llm.llama import Params

# They go with the model when it is saved.
COMPANIONS = [
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates*",
    "vocab.json",
    "merges.txt",
]
INDEX = "model.safetensors.index.json"
WEIGHTS = ["model*.safetensors", INDEX]
SETTINGS = ["config.json", lora.SETTINGS_FILE]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Pretrained:
    """A model in a folder or on the hub. Its weights are not fetched until `load` is called.

    A folder with peft's adapters stands for the model that they were trained on, with them added.
    """

    def __init__(self, source: str) -> None:
        self.source = self.base = source
        self.folder = base_folder = _fetch(source, *SETTINGS, *COMPANIONS)
        self.adapter_settings = self.settings_in(lora.SETTINGS_FILE)
        lora.check(self.adapter_settings)
        if self.adapter_settings and not (self.folder / "config.json").exists():
            self.base = str(self.adapter_settings.get("base_model_name_or_path"))
            base_folder = _fetch(self.base, *SETTINGS, *COMPANIONS)
            if not (self.folder / "tokenizer.json").exists():  # peft itself saves none.
                self.folder = base_folder
        self.stored_settings = _json(base_folder / "config.json")
        settings = completed(self.stored_settings)
        self.most_tokens = settings["max_position_embeddings"]
        self.config, self.layout = config_of(settings), layout_of(settings)

    def tokenizer(self) -> Tokenizer:
        path = self.folder / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_buffer(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} cannot be read: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.add_tokens(_added_tokens(self.settings_in("tokenizer_config.json"), tokenizer))
        return tokenizer

    def settings_in(self, name: str) -> dict[str, Any]:
        """Those of a JSON file that a model may lack."""
        return _json(self.folder / name) if (self.folder / name).exists() else {}

    def stop_tokens(self) -> set[int]:
        settings = self.stored_settings | self.settings_in("generation_config.json")
        tokens = settings.get("eos_token_id")
        return set(tokens if isinstance(tokens, list) else [tokens]) - {None}

    def load(self, dtype: Any) -> Params:
        tensors = dict(_under_the_usual_names(_weights_in(_fetch(self.base, *WEIGHTS))))
        if self.adapter_settings:
            adapters = _tensors(_fetch(self.source, lora.TENSORS_FILE) / lora.TENSORS_FILE)
            tensors = lora.merged(tensors, self.adapter_settings, adapters)
        if "head" not in self.layout and HEAD in tensors:
            # As in transformers, tied weights may have either name, and two that differ stay apart.
            embedding = tensors.setdefault(EMBEDDING, tensors[HEAD])
            if not np.array_equal(embedding, tensors[HEAD]):
                self.layout["head"] = Stored([HEAD], self.layout["embedding"].shape)

        def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name not in tensors or tensors[name].shape != shape:
                found = tensors[name].shape if name in tensors else "none"
                raise ValueError(f"{self.source} needs a {name} of shape {shape}, and has {found}")
            return tensors.pop(name)

        def param(stored: Stored) -> jax.Array:
            parts = [take(name, stored.shape) for name in stored.all_names()]
            return jnp.array(stored.join(parts).astype(dtype))

        return jax.tree.map(param, self.layout)

    def tensors(self, params: Params) -> dict[str, np.ndarray]:
        """The parameters, or their gradients, under the checkpoint's names."""
        named: dict[str, np.ndarray] = {}
        for stored, param in zip(*map(jax.tree.leaves, (self.layout, params)), strict=True):
            named |= zip(stored.all_names(), stored.split(np.asarray(param)), strict=True)
        return named

    def save(self, params: Params, folder: Path) -> None:
        settings = {k: v for k, v in self.stored_settings.items() if k != "torch_dtype"}
        settings["dtype"] = params["embedding"].dtype.name
        self._write(folder, "config.json", settings, "model.safetensors", self.tensors(params))

    def save_adapters(self, adapters: lora.Adapters, folder: Path) -> None:
        is_local = Path(self.source).is_dir()
        base = str(self.folder.resolve()) if is_local else self.source
        settings, tensors = lora.as_stored(adapters, base)
        self._write(folder, lora.SETTINGS_FILE, settings, lora.TENSORS_FILE, tensors)

    def _write(
        self, folder: Path, settings_name: str, settings: Any, tensors_name: str, tensors: Any
    ) -> None:
        """No file in `folder` changes until all the new ones are written."""
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            staging = Path(temporary)
            (staging / settings_name).write_text(json.dumps(settings, indent=2) + "\n")
            safetensors.numpy.save_file(tensors, staging / tensors_name, {"format": "pt"})
            # safetensors makes its file private.
            shutil.copymode(staging / settings_name, staging / tensors_name)
            for path in _matching(self.folder, COMPANIONS):
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, staging / path.name)

            new = list(staging.iterdir())
            # What an earlier model left there goes away with the staging folder.
            discarded = Path(tempfile.mkdtemp(dir=staging))
            for path in _matching(folder, [*SETTINGS, *COMPANIONS, *WEIGHTS, lora.TENSORS_FILE]):
                if path.is_dir() or staging / path.name not in new:
                    path.replace(discarded / path.name)
            for path in new:
                path.replace(folder / path.name)


def _fetch(source: str, *patterns: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=[*patterns]))
    except Exception as error:  # The hub's errors and its HTTP client's share no other base.
        cause = " ".join(str(error).split())
        raise ValueError(f"{source} is no folder, and the hub gave none: {cause}") from None


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def _tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _weights_in(folder: Path) -> dict[str, np.ndarray]:
    names = {"model.safetensors"}
    if (folder / INDEX).exists() and not (folder / "model.safetensors").exists():
        names = set(_json(folder / INDEX)["weight_map"].values())
    tensors: dict[str, np.ndarray] = {}
    for name in sorted(names):
        tensors |= _tensors(folder / name)
    return tensors


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _under_the_usual_names(tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """With `model.` in front, and with a tensor for each expert where they were stacked."""
    for name, tensor in tensors.items():
        name = name if name.startswith(("model.", "lm_head.")) else f"model.{name}"
        module, _, last = name.rpartition(".")
        if not (module.endswith(".experts") and tensor.ndim == 3):
            yield name, tensor
            continue
        parts = last.removesuffix("_proj").split("_")  # "gate_up_proj" holds two.
        for expert, stacked in enumerate(tensor):
            for part, matrix in zip(parts, np.array_split(stacked, len(parts)), strict=True):
                yield f"{module}.{expert}.{part}_proj.weight", matrix


def _added_tokens(settings: dict[str, Any], tokenizer: Tokenizer) -> list[AddedToken]:
    """Those that only `tokenizer_config.json` keeps whole, in the order of their numbers."""
    numbered = settings.get("added_tokens_decoder") or {}
    tokens = [AddedToken(**numbered[number]) for number in sorted(numbered, key=int)]
    special = [token for name, token in settings.items() if name.endswith("_token")]
    for name in ("extra_special_tokens", "additional_special_tokens"):
        listed = settings.get(name) or []
        special += listed.values() if isinstance(listed, dict) else listed
    for token in special:
        content = token["content"] if isinstance(token, dict) else token
        if isinstance(content, str):
            tokens.append(AddedToken(content, special=True))

    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    new: dict[str, AddedToken] = {}
    for token in tokens:
        if token.content not in known:
            new.setdefault(token.content, token)
    return list(new.values())
