"""transformers' Trainer on a tiny BERT. Its argument is JSON for `TrainingArguments`."""

import json
import os
import sys

import torch
import transformers

transformers.set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 9}
no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
config = transformers.BertConfig(num_hidden_layers=1, **sizes, **no_dropout)
model = transformers.BertForSequenceClassification(config)
data = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(9, (64, 6))]
arguments = transformers.TrainingArguments(
    "output",
    max_steps=8,
    learning_rate=0.02,
    weight_decay=0.1,
    logging_steps=1,
    save_steps=4,
    disable_tqdm=True,
    **json.loads(sys.argv[1]),
)
histories = []
for checkpoint in (None, "output/checkpoint-4"):
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(checkpoint)
    histories += [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
if trainer.is_world_process_zero():
    optimizer = type(trainer.optimizer.optimizer).__name__
    run = {"device": model.device.type, "processes": arguments.world_size, "optimizer": optimizer}
    print(json.dumps({**run, "losses": histories}))
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    # Gloo's thread may still be freeing tensors when Python ends, which aborts the process. So the
    # run without the stand-in, which only gives the expected losses, does not wait for that end.
    if arguments.use_cpu:
        sys.stdout.flush()
        os._exit(0)
