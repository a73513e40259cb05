"""What the scripts have in common: command lines, text files and checkpoints."""
