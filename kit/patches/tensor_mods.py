"""A `qkv_mod`, `row_mod` or `output_mod`. It gets whole tensors, so it could read later tokens."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kit.attention.call import At
from kit.errors import KitError, warn_user
from kit.internals import in_backward_pass, saving_finite_tensors
from kit.kernels.user_functions import name_of
from kit.patches.leaks import Outcome, RecordedCall
from kit.patches.operations import Recording

TENSORS = {"qkv_mod": "q, k, v", "row_mod": "scores", "output_mod": "out"}
TensorFunction = Callable[..., Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class TensorMod:
    """The function may keep what it is given, so it sees only real text, and sees that once."""

    role: str
    function: TensorFunction
    reads_ahead: bool

    def __post_init__(self) -> None:
        parameters = f"{TENSORS[self.role]}, at"
        try:
            signature = inspect.signature(getattr(self.function, "forward", self.function))
            signature.bind(*parameters.split(","))
        except (TypeError, ValueError) as error:
            raise KitError(
                f"{self.role} must be a function ({parameters}); {name_of(self.function)} is not: "
                f"{error}."
            ) from error

    def __call__(self, tensors: Sequence[Tensor], at: At, outcome: Outcome) -> list[Tensor]:
        """The edited `tensors`. `outcome` turns those into what the model goes on to use."""
        if self.reads_ahead or tensors[0].shape[2] == 1:
            return self._edit(_copies(tensors), at)
        return self._edit_causally(tensors, at, outcome)

    def _edit(self, tensors: Sequence[Tensor], at: At) -> list[Tensor]:
        with saving_finite_tensors(self.role == "row_mod"):
            result = self.function(*tensors, at)
        outs = list(result) if isinstance(result, Sequence) else [result]
        wanted = [list(x.shape) for x in tensors]
        got = [_shape_or_kind(out) for out in outs]
        if got != wanted:
            names = TENSORS[self.role]
            raise KitError(
                f"{self.role}({names}, at) must return {names} as floats of shape "
                f"{str(wanted)[1:-1]}, but {name_of(self.function)} returned {str(got)[1:-1]}."
            )
        return [out.to(x) for out, x in zip(outs, tensors, strict=True)]

    @torch.compiler.disable(reason="the kit checks an edit for leaks, unless reads_ahead=True")
    def _edit_causally(self, tensors: Sequence[Tensor], at: At, outcome: Outcome) -> list[Tensor]:
        inputs = _copies(tensors)
        # A backward pass records too, since PyTorch may pick other operations while it is recorded.
        with Recording() as recording:
            outputs = self._edit(inputs, at)
        if in_backward_pass():
            return outputs
        call = RecordedCall(recording, inputs, tensors, outputs, outcome)
        name = f"The {self.role} {name_of(self.function)}"
        if call.reads_later_tokens():
            raise KitError(
                f"{name} lets later tokens change earlier ones in layer {at.layer}. A loss from "
                "one pass would see the tokens that it predicts, and differ from what decoding "
                "gives. The usual cause is a sum, mean, max or top-k along the tokens, which is "
                "axis 2. Treat each token by itself, or evict keys with a mask_mod whose table is "
                "made from the text so far. If you mean to read ahead, pass reads_ahead=True."
            )
        if self.role == "row_mod" and not call.keeps_tokens_apart and _misses_rows(call, at):
            warn_user(
                f"{name} carries values from row to row, but gets a long text a band of rows at a "
                "time, and one row when decoding. So it starts afresh in each band. To use earlier "
                "queries' weights, read them from kit.trace, and hide keys with a mask_mod."
            )
        return outputs


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A function may work in place, which must reach neither the cache nor autograd's tensors."""
    return [x.clone() for x in tensors]


def _misses_rows(call: RecordedCall, at: At) -> bool:
    return bool(at.q_idx[:, :, 0].any()) and call.reads_earlier_tokens()


def _shape_or_kind(x: object) -> list[int] | torch.dtype | str:
    if isinstance(x, Tensor):
        return list(x.shape) if x.is_floating_point() else x.dtype
    return type(x).__name__
