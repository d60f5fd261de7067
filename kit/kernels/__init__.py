"""Rotary and attention kernels, in Triton and in PyTorch.

Shapes, here and throughout the kit: B batch, H query heads, Hkv key/value heads, Tq queries,
Tk keys, D head size, Dv that of V, R the channels of a head that rotate.
"""

from kit.kernels.bands import merge
from kit.kernels.dispatch import attention, rope
from kit.kernels.launch import count_launches

__all__ = ["attention", "count_launches", "merge", "reference", "rope"]
