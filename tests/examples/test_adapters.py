"""LoRA, beside peft. Nothing is downloaded."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch

from llm import llama, lora
from llm.pretrained import Pretrained
from tests.examples.models import (
    CHATS,
    contents,
    held_out_losses,
    load_in_transformers,
    loss_in_transformers,
    save_model,
    share_of_scale,
    update_json,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standard_promotion")]


def load_in_peft(folder):
    import peft

    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


def held_out_loss(theirs):
    return pytest.approx(loss_in_transformers(theirs, "tiny", CHATS[-1:]).item(), abs=1e-3)


def save_pefts_own(folder, **options):
    import peft

    settings = peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options)
    theirs = peft.get_peft_model(load_in_transformers("tiny"), settings)
    for param in filter(lambda param: param.requires_grad, theirs.parameters()):
        param.data.normal_(0, 0.1)
    theirs.save_pretrained(folder)
    return theirs


@pytest.mark.optimized
def test_a_whole_model_then_adapters_on_it_and_those_again_learn_and_load(run_finetune):
    theirs, model = load_in_transformers("tiny"), "tiny"
    for out, options, load in [
        ("whole", ["--lr=1e-3"], load_in_transformers),
        ("adapters", ["--lora-rank=4"], load_in_peft),
        ("further", ["--lora-rank=4"], load_in_peft),
    ]:
        printed = run_finetune("chats.jsonl", "--steps=6", "--model", model, "--out", out, *options)
        before, after = held_out_losses(printed)
        assert before == held_out_loss(theirs) and after < before - 0.05
        theirs, model = load(f"{out}/model"), f"{out}/model"
        assert after == held_out_loss(theirs)
    assert not {"model.safetensors", "config.json"} & set(map(str, contents(Path(model))))
    assert Pretrained(model).base == str(Path("whole/model").resolve())


def test_adapters_learn_on_quantized_weights_and_peft_loads_them(run_finetune, capsys):
    with pytest.raises(SystemExit):
        run_finetune("chats.jsonl", "--weights=int4")
    assert "--weights needs --lora-rank" in capsys.readouterr().err
    printed = run_finetune("chats.jsonl", "--steps=6", "--lora-rank=4", "--weights=int8")
    before, after = held_out_losses(printed)
    models = load_in_transformers("tiny"), load_in_peft("runs/finetune/model")
    unquantized = [loss_in_transformers(theirs, "tiny", CHATS[-1:]).item() for theirs in models]
    assert after < before - 0.05 and [before, after] == pytest.approx(unquantized, abs=0.02)


def test_pefts_adapters_are_trained_further_with_their_own_scale_and_layers(run_finetune):
    theirs = save_pefts_own("theirs", lora_alpha=7, target_modules=["q_proj", "up_proj"])
    with pytest.raises(SystemExit, match="--lora-rank must be 2, as that of theirs is"):
        run_finetune("chats.jsonl", "--model=theirs", "--lora-rank=3")
    before, after = held_out_losses(run_finetune("chats.jsonl", "--model=theirs", "--lora-rank=2"))
    assert before == held_out_loss(theirs) and after < before - 0.01
    assert after == held_out_loss(load_in_peft("runs/finetune/model"))


def test_an_adapter_that_began_orthogonal_loads(run_finetune):
    theirs = save_pefts_own("theirs", init_lora_weights="orthogonal")
    before, _ = held_out_losses(run_finetune("chats.jsonl", "--model=theirs"))
    assert before == held_out_loss(theirs)


TOKENS, logits = np.arange(20)[None], jax.jit(llama.logits, static_argnums=0)


def assert_same_logits(model, weights, theirs):
    got = torch.from_dlpack(logits(model.config, weights, TOKENS))
    assert share_of_scale(got, theirs(torch.tensor(TOKENS)).logits) < 1e-5


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3_moe"])
def test_adapters_give_pefts_logits_attached_and_loaded_again(name, tiny):
    import peft

    save_model(name, tiny)
    model = Pretrained("tiny")
    settings, initial = lora.initial(model.layout, 3, 0)
    adapters = optax.tree.scale(0.1, optax.tree.random_like(jax.random.key(0), initial))
    model.save_adapters(settings, adapters, Path("adapters"))
    attached = lora.attached(model.layout, settings.scale, model.load(np.float32), adapters)
    theirs = peft.PeftModel.from_pretrained(load_in_transformers(tiny), "adapters")
    for weights in (attached, Pretrained("adapters").load(np.float32)):
        assert_same_logits(model, weights, theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_alpha": 5, "use_rslora": True, "target_modules": "all-linear"},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "eva"},
    ],
    ids=["rslora", "mica", "nora", "eva"],
)
@pytest.mark.filterwarnings("ignore:.*eva")
def test_pefts_own_adapters_load(options, tiny):
    theirs = save_pefts_own("theirs", **options)
    ours = Pretrained("theirs")
    assert_same_logits(ours, ours.load(np.float32), theirs)


@pytest.mark.parametrize("setting", [{"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_other_adapters_are_refused_by_name(setting, tmp_path):
    update_json(tmp_path / "adapter_config.json", **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        Pretrained(str(tmp_path))
