"""Device code, one folder per kernel family. Only `contract` and each family's `config` may be imported without the compiler."""
