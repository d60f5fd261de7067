"""What notebooks and trainers do to a model: interrupt it, copy it and replicate it."""

import itertools
import sys


def interrupted(function, line):
    """Call `function`, and raise KeyboardInterrupt at the `line`-th line that the kit executes. True if that fired."""
    try:
        return (
            lines_run(function, stop_at=line) > line
        )  # Python drops an interrupt while it closes a generator
    except KeyboardInterrupt:
        return True


def lines_run(function, stop_at=None):
    """How many lines of the kit `function` executes."""
    lines = itertools.count()

    def on_line(frame, event, _):
        if event == "line" and next(lines) == stop_at:
            raise KeyboardInterrupt
        return on_line

    previous = sys.gettrace()
    sys.settrace(
        lambda frame, *_: (
            on_line if frame.f_globals.get("__name__", "").startswith("kit.") else None
        )
    )
    try:
        function()
    finally:
        sys.settrace(previous)
    return next(lines)


def replica_on(module, weights):
    """What nn.DataParallel makes of `module` on another device, which holds the parameters of `weights`."""
    twin = module._replicate_for_data_parallel()
    twin._modules = {
        name: child and replica_on(child, weights._modules[name])
        for name, child in module._modules.items()
    }
    for name, weight in weights._parameters.items():
        setattr(twin, name, None if weight is None else weight.detach())
    return twin
