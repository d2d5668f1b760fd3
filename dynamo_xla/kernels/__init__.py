"""CPU kernels that are written in Python, compiled by LLVM, and called from inside XLA.

Each file holds one kernel family, and the JAX function that launches it. They know nothing of
ATen: `lowering/targets/cpu/kernels/` decides which op runs on which. See docs/kernels.md.
"""
