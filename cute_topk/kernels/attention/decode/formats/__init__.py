"""The cache formats, one file each: where a row's bytes are, and what they mean."""

from . import deepseek_v4, deepseek_v32, plain

FORMATS = {"plain": plain.describe, "deepseek_v32": deepseek_v32.describe, "deepseek_v4": deepseek_v4.describe}
