"""`accelerate(model)` runs the sparse-attention layers of a Hugging Face transformers model on this package.

`families` lists the models and what replaces their layers: `latent`, `deepseek_v4`, `qwen`, `minimax` and `dense`. Those share
`replacement`, their base class, and `step`, which reads the attention mask. `entry` checks each call of the whole model.
"""

from .install import accelerate

__all__ = ["accelerate"]
