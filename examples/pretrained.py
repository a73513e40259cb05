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
from llama import Params
from llama_settings import Stored, completed, config_of, layout_of
from tokenizers import AddedToken, Tokenizer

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
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Pretrained:
    """A model in a folder or on the hub. Its weights are not fetched until `load` is called."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.folder = self._fetch("config.json", *COMPANIONS)
        self.stored_settings = self._json("config.json")
        settings = completed(self.stored_settings)
        self.most_tokens = settings["max_position_embeddings"]
        self.config, self.layout = config_of(settings), layout_of(settings)

    def _fetch(self, *patterns: str) -> Path:
        if Path(self.source).is_dir():
            return Path(self.source)
        try:
            return Path(huggingface_hub.snapshot_download(self.source, allow_patterns=[*patterns]))
        except Exception as error:  # The hub's errors and its HTTP client's share no other base.
            cause = " ".join(str(error).split())
            raise ValueError(
                f"{self.source} is no folder, and the hub gave none: {cause}"
            ) from None

    def _json(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_bytes())
        except ValueError as error:
            raise ValueError(f"{self.folder / name} is not JSON: {error}") from None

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
        return self._json(name) if (self.folder / name).exists() else {}

    def load(self, dtype: Any) -> Params:
        self.folder = self._fetch(*WEIGHTS)
        names = {"model.safetensors"}
        if (self.folder / INDEX).exists() and not (self.folder / "model.safetensors").exists():
            names = set(self._json(INDEX)["weight_map"].values())
        tensors: dict[str, np.ndarray] = {}
        for name in sorted(names):
            try:
                tensors |= safetensors.numpy.load_file(self.folder / name)
            except safetensors.SafetensorError as error:
                raise ValueError(f"{self.folder / name} cannot be read: {error}") from None
        tensors = dict(_under_the_usual_names(tensors))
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
        """No file in `folder` changes until all the new ones are written."""
        folder.mkdir(parents=True, exist_ok=True)
        settings = {k: v for k, v in self.stored_settings.items() if k != "torch_dtype"}
        settings["dtype"] = params["embedding"].dtype.name
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            staging = Path(temporary)
            (staging / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
            weights = staging / "model.safetensors"
            safetensors.numpy.save_file(self.tensors(params), weights, {"format": "pt"})
            shutil.copymode(staging / "config.json", weights)  # safetensors makes it private.
            for path in _matching(self.folder, COMPANIONS):
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, staging / path.name)

            new = list(staging.iterdir())
            # What an earlier model left there goes away with the staging folder.
            discarded = Path(tempfile.mkdtemp(dir=staging))
            for path in _matching(folder, COMPANIONS + WEIGHTS):
                if path.is_dir() or staging / path.name not in new:
                    path.replace(discarded / path.name)
            for path in new:
                path.replace(folder / path.name)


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
