"""The processes that share a run: this one alone, or the ranks of `torch.distributed`."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from kit.errors import KitError

# For the slowest rank's share of one round. gloo notices at once that a process has died.
LONGEST_WAIT = timedelta(hours=24)
KEPT = "With store=, the same call goes on from what was finished."

Job = TypeVar("Job")
Value = TypeVar("Value")


class OtherRankFailed(KitError):
    pass


@dataclass(frozen=True)
class _Failure:
    reason: str


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls, in the same order. With no `group`, there is one."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    def gather(self, value: Value) -> list[Value]:
        """The `value` of each rank."""
        values = [value] * self.size
        if self.group is None:
            return values
        try:
            dist.all_gather_object(values, value, group=self.group)
        except RuntimeError as error:
            raise OtherRankFailed(f"Another rank has died, or does not answer. {KEPT}") from error
        for rank, sent in enumerate(values):
            if isinstance(sent, _Failure):
                raise OtherRankFailed(f"Rank {rank} failed with {sent.reason}\n{KEPT}")
        return values

    def share(
        self, function: Callable[[Job], Value], jobs: Sequence[Job]
    ) -> Iterator[tuple[Job, Value]]:
        """Each job with its result, on every rank. In each round, a rank runs one of them."""
        for start in range(0, len(jobs), self.size):
            this_round = jobs[start : start + self.size]
            own = [(job, function(job)) for job in this_round[self.rank : self.rank + 1]]
            for finished in self.gather(own):
                yield from finished


@contextmanager
def joined(distributed: bool) -> Iterator[Ranks]:
    """If the block fails on one rank, it fails on all, and none is left waiting."""
    if not distributed:
        yield Ranks()
        return
    _start_default_group()
    # The user's group may be NCCL's, or give up after ten minutes.
    group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
    ranks = Ranks(group, dist.get_rank(), dist.get_world_size())
    try:
        yield ranks
    except OtherRankFailed:
        raise
    except BaseException as error:
        with suppress(OtherRankFailed):
            ranks.gather(_Failure(f"{type(error).__name__}: {error}"))
        raise
    else:
        ranks.gather(None)  # to hear of a failure after the last round
    finally:
        dist.destroy_process_group(group)


def _start_default_group() -> None:
    """It stays for later calls, since torchrun's rendezvous cannot safely be used twice."""
    if dist.is_initialized():
        return
    if "RANK" not in os.environ:
        raise KitError(
            "distributed=True needs a process for each rank. Start your script with torchrun, "
            "as in `torchrun --nproc-per-node 2 script.py`, or leave distributed out."
        )
    dist.init_process_group("gloo")
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
