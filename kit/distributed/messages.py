"""Messages between ranks: a JSON header, and tensors. If a peer fails, the error names it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Protocol, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

from kit.devices import dtype_name
from kit.errors import KitError

FAREWELL_SECONDS = 5  # how long a rank that is stopping waits for each other one to hear of it


class Header(TypedDict, total=False):
    # At a barrier: the values on which all ranks must agree.
    identity: dict[str, str]
    # With hidden states from rank 0.
    past: int  # how many tokens the caches hold already
    cached: bool  # whether the pass keeps a cache
    rope: dict[str, object] | None  # the config values that `scale_rope` has set
    states: bool  # whether to send back each layer's input too
    # From a rank that is stopping: why, or None if all went well.
    error: str | None


class _Group(Protocol):
    """What gloo's and NCCL's process groups have in common."""

    def send(self, tensors: list[Tensor], peer: int, tag: int, /) -> dist.Work: ...

    def recv(self, tensors: list[Tensor], peer: int, tag: int, /) -> dist.Work: ...


class Links:
    """This rank's process groups.

    They are its own, so torch's default group stays free, and a cell can run again. Headers go over
    gloo, which notices at once that a process has died. Tensors on a GPU go over NCCL.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        timeout: float,
        *,
        loopback: bool,
    ) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.timeout = timeout
        try:
            self._header_group = self._join_gloo(store, loopback=loopback)
        except RuntimeError as error:
            raise KitError(f"Not all {size} ranks joined within {timeout:g} s: {error}") from error
        if device.type == "cuda":
            self._tensor_group = self._join_nccl(store)
            self._wire_device = device
        else:
            self._tensor_group = self._header_group
            self._wire_device = torch.device("cpu")

    def _join_gloo(self, store: dist.Store, *, loopback: bool) -> _Group:
        limit = timedelta(seconds=self.timeout)
        store.set(f"joined/{self.rank}", "")
        store.wait([f"joined/{other}" for other in range(self.size)], limit)

        gloo: Any = dist.ProcessGroupGloo  # torch's stubs lack its options, `send` and `recv`
        store = dist.PrefixStore("gloo", store)
        if not loopback:
            return gloo(store, self.rank, self.size, limit)
        options = gloo._Options()
        options._devices = [gloo.create_device("127.0.0.1")]
        options._timeout = limit
        return gloo(store, self.rank, self.size, options)

    def _join_nccl(self, store: dist.Store) -> _Group:
        nccl: Any = dist.ProcessGroupNCCL  # torch's stubs lack its `send` and `recv`
        return nccl(dist.PrefixStore("nccl", store), self.rank, self.size)

    def send(
        self,
        peer: int,
        header: Header,
        tensors: Mapping[str, Tensor] | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """A message is the length of a text, the text, and then the tensors that it describes."""
        tensors = tensors or {}
        layout = {name: (dtype_name(x.dtype), x.shape) for name, x in tensors.items()}
        encoded = json.dumps([header, layout]).encode()
        text = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
        outgoing = [x.detach().to(self._wire_device).contiguous() for x in tensors.values()]
        with _waiting_for(peer, timeout or self.timeout) as limit:
            for part in (torch.tensor([len(text)]), text):
                self._header_group.send([part], peer, 0).wait(limit)
            for part in outgoing:
                self._tensor_group.send([part], peer, 0).wait(limit)

    def receive(self, peer: int, timeout: float) -> tuple[Header, dict[str, Tensor]]:
        """The next message. One that reports an error raises it."""

        def take(group: _Group, into: Tensor) -> Tensor:
            with _waiting_for(peer, timeout) as limit:
                group.recv([into], peer, 0).wait(limit)
            return into

        length = int(take(self._header_group, torch.tensor([0])))
        text = take(self._header_group, torch.empty(length, dtype=torch.uint8))
        header, layout = json.loads(text.numpy().tobytes())
        if header.get("error"):
            raise KitError(header["error"])
        tensors = {}
        for name, (dtype, shape) in layout.items():
            empty = torch.empty(shape, dtype=getattr(torch, dtype), device=self._wire_device)
            tensors[name] = take(self._tensor_group, empty).to(self.device)
        return header, tensors

    def close(self, error: str | None) -> None:
        """Tell the other ranks that this one is stopping, and close the connections."""
        peers = range(1, self.size) if self.rank == 0 else [0]
        for peer in peers:
            with suppress(KitError):
                self.send(peer, {"error": error}, timeout=min(self.timeout, FAREWELL_SECONDS))
        del self._header_group, self._tensor_group


@contextmanager
def _waiting_for(peer: int, timeout: float) -> Iterator[timedelta]:
    try:
        yield timedelta(seconds=timeout)
    except RuntimeError as error:
        raise KitError(f"Rank {peer} has died, or did not answer within {timeout:g} s.") from error
