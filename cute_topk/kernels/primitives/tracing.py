"""Lets plain objects be used inside run-time branches and loops."""

from typing import Any


class Fixed:
    """An object that never changes once made.

    The DSL assumes that calling a method changes its object, and tries to carry that through the enclosing branch or loop.
    This tells it that there is nothing to carry.
    """

    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> Any:
        return self
