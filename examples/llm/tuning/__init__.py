"""What only `finetune.py` needs: its data, its step and its folders."""
