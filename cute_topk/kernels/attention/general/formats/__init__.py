"""How each cache format gives up eight channels of a row. A new format is one more `Format` in this table."""

from .deepseek import DeepseekV4, DeepseekV32
from .pieces import Format
from .plain import Plain

FORMATS: dict[str, type[Format]] = {"plain": Plain, "deepseek_v32": DeepseekV32, "deepseek_v4": DeepseekV4}
