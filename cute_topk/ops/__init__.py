"""One file per operation: check the arguments, choose a kernel, launch it."""
