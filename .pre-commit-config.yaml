# `pip install -e ".[dev]" && pre-commit install`. The tools come from that environment, so they are the ones that CI runs.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff check, entry: ruff check --fix, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: ruff format, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: mypy, language: system, types: [python], pass_filenames: false }
