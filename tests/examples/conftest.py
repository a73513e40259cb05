import shutil
import sys

import pytest

from tests.examples.models import CHAT_LINES, PLAIN, TEXT, llama_2_tokenizer, save_model


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_model("llama", folder, PLAIN)
    return folder


@pytest.fixture(scope="module", params=["bytes", "SentencePiece"])
def any_tokenizer(request, tiny_folder):
    import transformers

    if request.param == "bytes":
        return transformers.AutoTokenizer.from_pretrained(tiny_folder)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=llama_2_tokenizer())


@pytest.fixture
def tiny(tiny_folder, tmp_path, monkeypatch):
    """A model to change at will, in a working folder that has `text.txt` and `chats.jsonl`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    (tmp_path / "chats.jsonl").write_text(CHAT_LINES)
    return shutil.copytree(tiny_folder, tmp_path / "tiny")


@pytest.fixture
def run_script(monkeypatch, capsys, standard_promotion):
    """Runs a script's command line in this process, and gives what it printed."""

    def run(script, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [script.__file__, *map(str, arguments)])
        script.main()
        return capsys.readouterr()

    return run


@pytest.fixture
def run_finetune(run_script, tiny):
    import finetune

    def run(file, *arguments):
        length = 32 if file == "text.txt" else 160
        usual = "--model=tiny", f"--length={length}", "--lr=0.01", "--steps=4"
        return run_script(finetune, file, *usual, *arguments)

    return run
