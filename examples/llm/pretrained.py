"""Reads and writes the folders in which Hugging Face keeps models.

transformers reads the config, the tokenizer and the settings for generation. The weights are ours.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from common.command import blaming
from llm import config, lora
from llm.layout import EMBEDDING, HEAD, Tensors, layout_of, tensors_from, weights_from
from llm.llama import Weights

CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer.json"
TENSORS, INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = [
    *(CONFIG, GENERATION, lora.SETTINGS_FILE),
    *(TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*", "vocab.json", "merges.txt"),
    "tokenizer.model",
]


class Pretrained:
    """A model in a folder or on the hub. Its weights are not fetched until they are needed.

    A folder with peft's adapters stands for the model that they were trained on, with them added.
    """

    def __init__(self, source: str) -> None:
        self.source = self.base = source
        self.folder = self.base_folder = _fetch(source, *SMALL_FILES)
        self.lora = None
        if (self.folder / lora.SETTINGS_FILE).exists():
            self.lora = lora.Settings(_json(self.folder / lora.SETTINGS_FILE))
        if self.lora and not (self.folder / CONFIG).exists():
            self.base = str(self.lora.stored.get(lora.BASE))
            self.base_folder = _fetch(self.base, *SMALL_FILES)

        self._stored_config = _json(self.base_folder / CONFIG)
        config.check(self._stored_config)
        with blaming(f"{self.base_folder / CONFIG} cannot be read"):
            self._theirs = AutoConfig.from_pretrained(self.base_folder, trust_remote_code=False)
        self._theirs.name_or_path = self.base  # transformers mends some tokenizers by their names.
        self.config, self.layout = config.config_of(self._theirs), layout_of(self._theirs)
        self.most_tokens: int = self._theirs.max_position_embeddings

        file = self._file(TOKENIZER)
        file.stat()  # Without it, transformers would make up an empty tokenizer.
        with blaming(f"the tokenizer in {file.parent} cannot be read"):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                file.parent, config=self._theirs, trust_remote_code=False
            )

    def _file(self, name: str) -> Path:
        """Adapters may have one of their own, and otherwise have their base's."""
        return (self.folder if (self.folder / name).exists() else self.base_folder) / name

    def generation_config(self) -> GenerationConfig:
        file = self._file(GENERATION)
        if not file.exists():
            return GenerationConfig.from_model_config(self._theirs.to_dict() | self._stored_config)
        with blaming(f"{file} cannot be read"):
            return GenerationConfig.from_pretrained(file.parent)

    def stop_tokens(self) -> set[int]:
        """The model's, and the tokenizer's, with which a chat template ends an answer."""
        tokens = self.generation_config().eos_token_id
        if tokens is None:
            tokens = self._theirs.eos_token_id
        listed = tokens if isinstance(tokens, list) else [tokens]
        return {token for token in (*listed, self.tokenizer.eos_token_id) if token is not None}

    def check_token(self, token: int) -> None:
        if token >= (count := self._theirs.vocab_size):
            raise ValueError(f"the tokenizer gave token {token}, and the model has {count}")

    def digest(self) -> str:
        """Of the files that decide what the model computes, wherever they lie."""
        files = self._weight_files() + ([self._adapter_file()] if self.lora else [])
        for folder in dict.fromkeys([self.base_folder, self.folder]):
            files += sorted(file for pattern in SMALL_FILES for file in folder.glob(pattern))
        hashed = hashlib.sha256()
        for file in files:
            with file.open("rb") as opened:
                hashed.update(hashlib.file_digest(opened, "sha256").digest())
        return hashed.hexdigest()[:16]

    def load(self, dtype: DTypeLike, bits: int | None = None) -> Weights:
        """With any adapters added in. With `bits`, the layers are then quantized."""
        tensors, adapters = self._read()
        return self._joined(tensors, adapters, dtype, bits)

    def load_apart(
        self, dtype: DTypeLike, bits: int | None = None
    ) -> tuple[Weights, lora.Adapters]:
        tensors, adapters = self._read()
        return self._joined(tensors, {}, dtype, bits), adapters

    def _weight_files(self) -> list[Path]:
        folder = _fetch(self.base, "model*.safetensors", INDEX)
        if (folder / TENSORS).exists() or not (folder / INDEX).exists():
            return [folder / TENSORS]
        return sorted({folder / name for name in _json(folder / INDEX)["weight_map"].values()})

    def _adapter_file(self) -> Path:
        return _fetch(self.source, lora.TENSORS_FILE) / lora.TENSORS_FILE

    def _read(self) -> tuple[Tensors, lora.Adapters]:
        tensors: Tensors = {}
        for file in self._weight_files():
            tensors.update(_under_the_usual_names(_tensors(file)))
        if self._theirs.tie_word_embeddings and HEAD in tensors:
            # As in transformers, tied weights may have either name, and two that differ stay apart.
            embedding = tensors.setdefault(EMBEDDING, tensors[HEAD])
            self.layout = layout_of(self._theirs, not np.array_equal(embedding, tensors[HEAD]))
        unread = _tensors(self._adapter_file()) if self.lora else {}
        stored_adapters = {name: np.asarray(tensor) for name, tensor in unread.items()}
        return tensors, lora.from_tensors(stored_adapters, tensors)

    def _joined(
        self, tensors: Tensors, adapters: lora.Adapters, dtype: DTypeLike, bits: int | None
    ) -> Weights:
        """It reads and drops one tensor at a time, so that the model is never in memory twice."""

        def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name not in tensors or tensors[name].shape != shape:
                found = tensors[name].shape if name in tensors else "none"
                raise ValueError(f"{self.base} needs a {name} of shape {shape}, and has {found}")
            tensor = np.asarray(tensors.pop(name))
            adapter = adapters.get(name.removesuffix(".weight"))
            return lora.added(tensor, self.lora.scale, adapter) if self.lora and adapter else tensor

        return weights_from(self.layout, take, dtype, bits)

    def save(self, weights: Weights, folder: Path) -> None:
        stored = self._stored_config | {"dtype": weights.embedding.dtype.name}
        stored.pop("torch_dtype", None)  # That setting's older name.
        self._write(folder / CONFIG, stored, folder / TENSORS, tensors_from(self.layout, weights))

    def save_adapters(self, settings: lora.Settings, adapters: lora.Adapters, folder: Path) -> None:
        base = str(self.base_folder.resolve()) if Path(self.base).is_dir() else self.base
        stored, tensors = settings.stored | {lora.BASE: base}, lora.as_tensors(adapters)
        self._write(folder / lora.SETTINGS_FILE, stored, folder / lora.TENSORS_FILE, tensors)

    def _write(self, settings_file: Path, settings: Any, tensors_file: Path, tensors: Any) -> None:
        """The folder must be new, so that no model is ever written over."""
        folder = settings_file.parent
        folder.mkdir(parents=True)
        settings_file.write_text(json.dumps(settings, indent=2) + "\n")
        with blaming(f"{folder} cannot be written"):
            safetensors.numpy.save_file(tensors, tensors_file, {"format": "pt"})
            self.tokenizer.save_pretrained(folder)
        shutil.copymode(settings_file, tensors_file)  # safetensors makes its file private.
        # Programs that convert a model need SentencePiece's file, which transformers leaves out.
        for name in (GENERATION, "tokenizer.model"):
            if self._file(name).exists():
                shutil.copyfile(self._file(name), folder / name)


class _PatientBar(huggingface_hub.utils.tqdm):
    """It shows a download, and nothing for files that are already here."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})


def _fetch(source: str, *patterns: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    with blaming(f"{source} is no folder, and the hub gave none"):
        options: dict[str, Any] = {"allow_patterns": [*patterns], "tqdm_class": _PatientBar}
        return Path(huggingface_hub.snapshot_download(source, **options))


def _json(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    with blaming(f"{path} is not a JSON object"):
        return {**json.loads(content)}


@dataclass
class _Unread:
    """A tensor that stays in its file until NumPy asks for it."""

    path: Path
    name: str
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        with _opened(self.path) as file:
            return file.get_tensor(self.name)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with blaming(f"{path} cannot be read"), safetensors.safe_open(path, "numpy") as file:
        yield file


def _tensors(path: Path) -> dict[str, Any]:
    with _opened(path) as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    return {name: _Unread(path, name, tuple(shape)) for name, shape in shapes.items()}


def _under_the_usual_names(tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
    """With `model.` in front, and with a tensor for each expert where they were stacked."""
    for name, tensor in tensors.items():
        name = name if name.startswith(("model.", "lm_head.")) else f"model.{name}"
        module, _, last = name.rpartition(".")
        if not (module.endswith(".experts") and len(tensor.shape) == 3):
            yield name, tensor
            continue
        parts = last.removesuffix("_proj").split("_")  # "gate_up_proj" holds two.
        for expert, stacked in enumerate(np.asarray(tensor)):
            for part, matrix in zip(parts, np.array_split(stacked, len(parts)), strict=True):
                yield f"{module}.{expert}.{part}_proj.weight", matrix
