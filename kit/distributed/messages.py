"""Messages between ranks: a JSON header, and tensors. Any failure of a peer becomes an error that names it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kit.devices import dtype_name
from kit.errors import KitError


class Links:
    """This rank's groups. They are its own, so torch's default group stays free, and a cell can run again.

    Headers go over gloo, which notices at once that a process has died. Tensors on a GPU go over NCCL.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        device: torch.device,
        timeout: float,
        *,
        loopback: bool,
    ) -> None:
        self.rank, self.size, self.device, self.timeout = rank, size, device, timeout
        gloo: Any = dist.ProcessGroupGloo
        try:
            store.set(f"joined/{rank}", "")
            store.wait([f"joined/{other}" for other in range(size)], timedelta(seconds=timeout))
            if loopback:
                options = gloo._Options()
                options._devices, options._timeout = (
                    [gloo.create_device("127.0.0.1")],
                    timedelta(seconds=timeout),
                )
            self.headers = gloo(
                dist.PrefixStore("gloo", store),
                rank,
                size,
                options if loopback else timedelta(seconds=timeout),
            )
        except RuntimeError as error:
            raise KitError(f"Not all {size} ranks joined within {timeout:g} s: {error}") from error
        nccl: Any = getattr(dist, "ProcessGroupNCCL", None)
        self.tensors = (
            nccl(dist.PrefixStore("nccl", store), rank, size)
            if device.type == "cuda"
            else self.headers
        )
        self.wire = device if device.type == "cuda" else torch.device("cpu")

    def send(
        self,
        peer: int,
        header: Mapping[str, object],
        tensors: Mapping[str, Tensor] | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        layout = {name: (dtype_name(x.dtype), x.shape) for name, x in (tensors or {}).items()}
        text = torch.frombuffer(bytearray(json.dumps([header, layout]).encode()), dtype=torch.uint8)
        parts = [(self.headers, torch.tensor([len(text)])), (self.headers, text)]
        parts += [
            (self.tensors, x.detach().to(self.wire).contiguous()) for x in (tensors or {}).values()
        ]
        with _naming(peer, timeout or self.timeout) as limit:
            for group, part in parts:
                group.send([part], peer, 0).wait(limit)

    def close(self) -> None:
        self.headers = self.tensors = None

    def receive(self, peer: int, timeout: float) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The next message. One that reports an error raises it."""

        def take(group: Any, into: Tensor) -> Tensor:
            with _naming(peer, timeout) as limit:
                group.recv([into], peer, 0).wait(limit)
            return into

        length = int(take(self.headers, torch.tensor([0])))
        header, layout = json.loads(
            take(self.headers, torch.empty(length, dtype=torch.uint8)).numpy().tobytes()
        )
        if header.get("error"):
            raise KitError(header["error"])
        empty = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device=self.wire)
            for name, (dtype, shape) in layout.items()
        }
        return header, {name: take(self.tensors, x).to(self.device) for name, x in empty.items()}


@contextmanager
def _naming(peer: int, timeout: float) -> Iterator[timedelta]:
    try:
        yield timedelta(seconds=timeout)
    except RuntimeError as error:
        raise KitError(f"Rank {peer} has died, or did not answer within {timeout:g} s.") from error
