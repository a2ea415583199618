"""The kernel that finds the exact top k of every row in one launch. Start reading at `kernel.py`."""
