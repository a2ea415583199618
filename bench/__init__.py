"""Checks and times cute_topk beside PyTorch, its peers and the hardware's floor. Run `python -m bench --help`."""
