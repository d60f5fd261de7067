import triton
import triton.language as tl


@triton.jit
def by_index(score, batch, head, position, key):
    return score + tl.where(key % 3 == position % 2, 3.0, 0.0)
