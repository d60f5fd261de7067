"""What the reference gives for a case: in float64, and in the case's own dtypes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from kit.devices import float64_device
from kit.kernels.reference import allowed_error, errors
from kit.workbench.cases import Function
from kit.workbench.results import AnyCase, Named, results

Result = TypeVar("Result")


class Expected(NamedTuple):
    exact: Named
    plain: Named

    def shares(self, name: str, got: Tensor) -> Tensor:
        """The error of each element of a result, where 1 is the limit."""
        exact, plain = self.exact[name], self.plain[name]
        if not plain.is_floating_point():  # a value on the edge of two integers may take either
            distance = errors(got, exact).cpu().minimum(errors(got, plain).cpu())
            return 2 * distance
        # A reference that overflows in its own dtype excuses nothing.
        wide = plain.to(exact.device).double()
        mended = wide.where(wide.isfinite(), exact).to(plain.dtype)
        return errors(got, exact).cpu() / allowed_error(exact, mended)


def expected_of(
    reference: Function, case: AnyCase, device: torch.device, gradients: bool
) -> Expected:
    plain = results(reference, case, case.inputs(device), gradients)
    exact = _in_float64(reference, case, float64_device(device), gradients)
    return Expected({name: _widened(x) for name, x in exact.items()}, plain)


def _in_float64(reference: Function, case: AnyCase, device: torch.device, gradients: bool) -> Named:
    widened = tree_map_only(Tensor, _widened, case.inputs(device))
    # This fails if the reference brings fp32 weights of its own to a product.
    with suppress(RuntimeError), _Float32IsFloat64():
        return results(reference, case, widened, gradients)
    widened = tree_map_only(Tensor, _widened, case.inputs(device))
    return results(reference, case, widened, gradients)


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


class _Float32IsFloat64(TorchFunctionMode):
    """A reference calls `.float()` to gain precision, which in float64 would lose it."""

    def __torch_function__(
        self,
        function: Callable[..., Result],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Result:
        if function is Tensor.float:
            function = Tensor.double  # type: ignore[assignment]
        elif function is not Tensor.view:
            args = [_wider_dtype(arg) for arg in args]
            kwargs = {name: _wider_dtype(value) for name, value in (kwargs or {}).items()}
        return function(*args, **(kwargs or {}))


def _wider_dtype(argument: object) -> object:
    return torch.float64 if argument is torch.float32 else argument
