"""Hooks through which an unmodified engine runs on this package. No engine is a dependency, and each is imported only when it is used."""
