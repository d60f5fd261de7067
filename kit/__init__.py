"""A notebook lab for attention, RoPE scaling and Triton kernels on transformers models.

The public names are listed in `__init__.pyi`. Each loads on first use, so importing the package
does not import torch.
"""

import lazy_loader

__version__ = "0.4.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
