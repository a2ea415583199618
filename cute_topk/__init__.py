"""Exact top-k and paged sparse attention for LLM decoding."""
