"""The small byte-level transformer that `train.py` and `gain.py` train from scratch."""
