"""The pretrained language models that `finetune.py` trains and `generate.py` runs."""
