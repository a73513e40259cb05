"""`make port`, and the example that trains on the stand-in and in JAX."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import port
from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.slow
USUAL = "text.txt", "--model=tiny", "--length=16"


@pytest.fixture
def gpt2(tiny):
    """A family that `make finetune` lacks, with dropout and a tied weight."""
    words = len(transformers.AutoTokenizer.from_pretrained(tiny))
    config = transformers.GPT2Config(
        vocab_size=words, n_positions=32, n_embd=16, n_layer=1, n_head=2
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tiny)
    return model.eval()


def test_it_trains_and_saves_a_folder_that_transformers_loads(gpt2, run_script):
    printed = run_script(port, *USUAL, "--steps=100", "--lr=0.01").out
    assert printed.endswith("saved runs/port\n") and len(re.findall("loss", printed)) == 100
    trained = transformers.AutoModelForCausalLM.from_pretrained("runs/port")
    tokenizer = transformers.AutoTokenizer.from_pretrained("runs/port")
    ids = tokenizer(Path("text.txt").read_text("utf-8"), return_tensors="pt").input_ids[:, :16]
    assert trained(ids, labels=ids).loss < gpt2(ids, labels=ids).loss - 1
    assert trained.lm_head.weight is trained.transformer.wte.weight
    assert run_script(port, *USUAL, "--steps=1").out.endswith("saved runs/port-2\n")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--out=tiny", "tiny is not empty"),
        ("--length=33", "--length must be from 2 to 32"),
        ("--lr=1e30", "the loss is not finite"),
    ],
)
def test_a_refused_run_saves_nothing(gpt2, run_script, argument, message):
    with pytest.raises(SystemExit, match=message):
        run_script(port, *USUAL, argument)
    assert not list(Path().glob("runs/*"))


def test_fine_tuning_points_here_for_a_family_that_it_lacks(gpt2, run_finetune):
    assert json.loads(Path("tiny/config.json").read_text())["model_type"] == "gpt2"
    with pytest.raises(SystemExit, match="`make port`"):
        run_finetune("text.txt")


def test_it_is_short_enough_to_copy():
    assert len(Path(port.__file__).read_text().splitlines()) < 100


def test_an_ascend_model_has_the_same_losses_on_the_stand_in_and_in_jax():
    done = run_python("-m", "npujax.torch", "--strict", ROOT / "examples" / "port_ascend.py")
    assert done.returncode == 0, done.stderr
    _, on_the_stand_in, in_jax = np.loadtxt(done.stdout.splitlines()[1:]).T
    np.testing.assert_allclose(in_jax, on_the_stand_in, atol=1e-4)
    assert in_jax[-1] < in_jax[0] / 2
