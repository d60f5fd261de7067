"""From a PyTorch `score_mod` or `mask_mod` to the arguments of the Triton kernels.

`recorder` calls the function on stand-ins, and builds a graph of `values` out of `operations` and
`lookups`. `source` writes a graph as Triton, which calls the helpers in `functions`. `scan` finds
the keys that a mask leaves visible, `slopes` makes ALiBi cheaper, and `fuse` joins these steps.
"""
