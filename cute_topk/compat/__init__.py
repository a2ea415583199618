"""Other projects' functions on these kernels, one module per project: a call site changes its import and nothing else."""

from ..jit.installation import check_unchanged

check_unchanged()  # an adapter may be imported long after the package
