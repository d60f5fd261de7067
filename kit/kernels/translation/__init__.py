"""From a PyTorch `score_mod` or `mask_mod` to the arguments of the Triton kernels.

`recorder` calls the function on stand-ins, and turns its `operations` into a graph of `values`.
`source` writes that graph as Triton, which calls the helpers in `functions`. `scan` finds the keys
that a mask leaves visible, and `fuse` joins all of these.
"""
