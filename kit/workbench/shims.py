"""A device function that the editor puts in place of the kit's, so that an edit stays right."""

import triton
import triton.language as tl


@triton.jit
def no_query_sees_all(
    low, high, key, key_stop, spans, span_offset, q_len, k_len, window, prefix, CAUSAL: tl.constexpr
):
    """Stands in for `queries_that_see_all`, since an edited `sees` may hide keys in any tile."""
    return low, low
