"""The Hopper kernel for 16-bit MLA with many heads: prefill and large batches."""
