"""What notebooks and trainers do to a model: interrupt it, copy it and replicate it."""

import itertools
import sys


def interrupted(function, line):
    """Call `function`, with a KeyboardInterrupt at the kit's `line`-th line. True if that fired."""
    try:
        count = lines_run(function, stop_at=line)
    except KeyboardInterrupt:
        return True
    return count > line  # Python drops an interrupt while it closes a generator


def lines_run(function, stop_at=None):
    """How many lines of the kit `function` executes."""
    lines = itertools.count()

    def on_line(frame, event, _):
        if event == "line" and next(lines) == stop_at:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        in_the_kit = frame.f_globals.get("__name__", "").startswith("kit.")
        return on_line if in_the_kit else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        function()
    finally:
        sys.settrace(previous)
    return next(lines)


def replica_on(module, weights):
    """What nn.DataParallel makes of `module` on a device that has the parameters of `weights`."""
    twin = module._replicate_for_data_parallel()
    twin._modules = {
        name: None if child is None else replica_on(child, weights._modules[name])
        for name, child in module._modules.items()
    }
    for name, weight in weights._parameters.items():
        setattr(twin, name, None if weight is None else weight.detach())
    return twin
