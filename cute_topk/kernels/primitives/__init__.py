"""This package wraps the PTX that the kernels share in typed functions, most of them named after their instruction."""
