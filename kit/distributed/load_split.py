"""`load_split`: starting the ranks, making them agree, and loading each one's layers."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import TypedDict

import torch
import torch.distributed as dist

from kit.config.overrides import per_layer_lists
from kit.config.read_spec import describe
from kit.devices import Device, DType, choose_device, dtype_name
from kit.distributed.messages import Links
from kit.distributed.split_model import Split, serve
from kit.errors import KitError, check_integer, check_positive
from kit.loading.blocks import Blocks
from kit.loading.open_model import open_model
from kit.loading.request import Request
from kit.loading.selection import EVERYTHING, check_is_a_chain, select
from kit.model.parts import find_decoder, layer_stack
from kit.model.state import update_state
from kit.writing import PathLike

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# The program of a rank that `ranks=` starts. It ends as soon as its input closes, which happens
# however rank 0 dies. That holds during the slow imports too.
WORKER = f"""
import json, os, shutil, sys, threading
job, meeting, rank, size = json.loads(sys.stdin.readline())
def end_with_rank_0():
    os.read(0, 1)
    shutil.rmtree(os.path.dirname(meeting), ignore_errors=True)
    os._exit(1)
threading.Thread(target=end_with_rank_0, daemon=True).start()
from {__name__} import _work
_work(job, meeting, rank, size)
"""


class _Job(TypedDict):
    """The arguments of `load_split`, in a form that can go to another process as JSON."""

    source: PathLike
    name: str | None
    timeout: float
    idle_timeout: float
    dtype: str
    device: str
    quantize: str | None
    family: str | None
    revision: str | None
    token: str | bool | None
    overrides: Mapping[str, object] | None


def load_split(
    source: PathLike,
    *,
    ranks: int | None = None,
    name: str | None = None,
    timeout: float = 120,
    idle_timeout: float = 3600,
    dtype: DType = "auto",
    device: Device = "auto",
    quantize: str | None = None,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Split:
    """Split a model's layers evenly over several processes: the ranks of `torchrun`, or `ranks` on
    this machine.

    On every rank but 0, this serves until rank 0 closes the split. The ranks must agree on the
    model's name, spec, dtype and quantization. Of the patches, only `scale_rope` is supported.

    Args:
        source: A Hub id, a folder, or the path of a config.
        ranks: How many processes to use on this machine, this one included. Leave it out under
            `torchrun`.
        name: The model's name. By default it comes from the Hub id, and a folder has none.
        timeout: The seconds that ranks wait for each other to join, and for a pass.
        idle_timeout: The seconds that they wait for loading, and between passes.
        dtype: A float type, or its name. "auto" is the checkpoint's half type on a GPU, and
            otherwise float32.
        device: A torch device. With "auto", each rank takes a GPU of its own if there are GPUs.
        quantize: A scheme of `kit.quantize`, which each rank applies to its layers.
        family: The family or the preset, as for `read_spec`.
        revision: A branch, tag or commit on the Hub.
        token: A Hub token, for a private or gated model.
        overrides: Values in place of the config's, as for `read_spec`.

    Returns:
        A split, whose `model` is on rank 0 and None elsewhere. Use it in a `with` block.

    Example:
        >>> ranks = 1  # each further rank is a new process on this machine
        >>> with kit.load_split("HuggingFaceTB/SmolLM2-135M-Instruct", ranks=ranks) as split:
        ...     reply = kit.generate(split.model, tokenizer, "Once", max_new_tokens=4)
    """
    job = _Job(
        source=source,
        name=name,
        timeout=check_positive("timeout", timeout),
        idle_timeout=check_positive("idle_timeout", idle_timeout),
        dtype=dtype_name(dtype),
        device=str(device),
        quantize=quantize,
        family=family,
        revision=revision,
        token=token,
        overrides=overrides,
    )
    return _join_torchrun(job) if ranks is None else _start_and_join(job, ranks)


def _join_torchrun(job: _Job) -> Split:
    if "RANK" not in os.environ:
        raise KitError(
            "Pass ranks= to start them on this machine, or run this script under torchrun."
        )
    timeout = job["timeout"]
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    except (RuntimeError, ValueError) as error:
        raise KitError(f"The ranks could not connect within {timeout:g} s: {error}") from error
    # A script may split twice, so each split has keys of its own in the store.
    number = store.add(f"kit/splits/{rank}", 1)
    return _join(job, dist.PrefixStore(f"kit/{number}", store), rank, size, loopback=False)


def _start_and_join(job: _Job, ranks: int) -> Split:
    """Start the other ranks on this machine, and be rank 0. They meet through a file."""
    size = check_integer("ranks", ranks, high=_count_layers(_request(job, job["device"])))
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        meeting = os.path.join(folder, "store")
        for rank in range(1, size):
            worker = _start_worker(job, meeting, rank, size)
            cleanup.callback(_end_worker, worker)
        split = _join(job, dist.FileStore(meeting), 0, size, loopback=True)
        split._cleanup = cleanup.pop_all()
    return split


def _start_worker(job: _Job, meeting: str, rank: int, size: int) -> subprocess.Popen[bytes]:
    """The job goes through a pipe, and not the command line, because it may hold a token."""
    arguments = json.dumps([job, meeting, rank, size], default=str)
    search_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    worker = subprocess.Popen(
        [sys.executable, "-c", WORKER],
        stdin=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))},
        start_new_session=True,  # so that interrupting a notebook's cell does not reach it
    )
    assert worker.stdin is not None
    worker.stdin.write(f"{arguments}\n".encode())
    worker.stdin.flush()
    return worker


def _end_worker(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    worker.communicate()


def _work(job: _Job, meeting: str, rank: int, size: int) -> None:
    with suppress(KitError):  # rank 0 reports it
        _join(job, dist.FileStore(meeting), rank, size, loopback=True)


def _join(job: _Job, store: dist.Store, rank: int, size: int, *, loopback: bool) -> Split:
    """Connect, and load this rank's layers. Any rank but 0 then serves until it is dismissed."""
    device = _claim_device(job["device"], rank)
    links = Links(store, rank, size, device, job["timeout"], loopback=loopback)
    request = _request(job, device)
    try:
        _agree(links, _identity(request, job["name"]), job["idle_timeout"])
        total = _count_layers(request)
        check_integer("the number of ranks", size, high=total)
        ranges = [range(total * i // size, total * (i + 1) // size) for i in range(size)]
        selection = select(request.empty, ranges[rank], EVERYTHING if rank == 0 else ())
        model = open_model(request, selection)
        update_state(model, whole_config=_values_for_all_layers(request, total))
        _agree(links, {}, job["idle_timeout"])
        if rank > 0:
            serve(links, Blocks(model, selection), job["idle_timeout"])
    except BaseException as error:
        links.close(f"Rank {rank} stopped: {str(error) or type(error).__name__}")
        raise
    return Split(model if rank == 0 else None, links, ranges, selection)


def _claim_device(name: str, rank: int) -> torch.device:
    """Unless `name` is one particular GPU, each rank on a machine takes a GPU of its own."""
    device = choose_device(name)
    if device.type != "cuda" or device.index is not None:
        return device
    index = int(os.environ.get("LOCAL_RANK", rank))
    if index >= torch.cuda.device_count():
        raise KitError(f'Rank {rank} has no GPU of its own. Use fewer ranks, or device="cpu".')
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _request(job: _Job, device: Device) -> Request:
    return Request(
        job["source"],
        dtype=job["dtype"],
        device=device,
        quantize=job["quantize"],
        family=job["family"],
        revision=job["revision"],
        token=job["token"],
        overrides=job["overrides"],
    )


def _count_layers(request: Request) -> int:
    """The number of layers, after a check that the model can be split."""
    empty = request.empty
    name = type(empty).__name__
    check_is_a_chain(empty, "load_split")
    # Rank 0 tells the others the length of the text from the keys in its own cache.
    other_types = set(describe(request.opened).layer_types) - ATTENTION_LAYERS
    if other_types:
        raise KitError(f"load_split cannot split {name}, which has {min(other_types)} layers.")
    if not select(empty, 0).modules["norm"]:
        raise KitError(f"load_split cannot split a {name} that has no final norm.")
    return len(layer_stack(empty))


def _values_for_all_layers(request: Request, total: int) -> dict[str, object]:
    """The config values that a rank's own config has only for its share of the layers."""
    config = find_decoder(request.empty).config
    return {**per_layer_lists(vars(config), total, slice(None)), "num_hidden_layers": total}


def model_name(source: str) -> str | None:
    """Petals' rule, under which copies in different accounts match. A folder has no name."""
    if os.path.isdir(source):
        return None
    without_account = source.rpartition("/")[2]
    return without_account.replace(".", "-").removesuffix("-hf") + "-hf"


def _identity(request: Request, name: str | None) -> dict[str, str]:
    """What every rank must have in common."""
    spec = describe(request.opened)
    values = {
        "name": name or model_name(request.checkpoint.name),
        "dtype": request.torch_dtype,
        "quantize": request.quantize,
        **spec.table()["value"].to_dict(),
        "windows": spec.windowed_layers,
    }
    for layer_type, rope in spec.ropes.items():
        values[f"the RoPE of {layer_type}"] = vars(rope)
    return {key: str(value) for key, value in values.items()}


def _agree(links: Links, identity: dict[str, str], timeout: float) -> None:
    """A barrier, at which rank 0 compares every rank's `identity` with its own."""
    if links.rank > 0:
        links.send(0, {"identity": identity}, timeout=timeout)
        links.receive(0, timeout)
        return
    headers = {rank: links.receive(rank, timeout)[0] for rank in range(1, links.size)}
    for rank, header in headers.items():
        for key, own in identity.items():
            theirs = header["identity"].get(key)
            if theirs != own:
                raise KitError(
                    f"The ranks hold different models: {key} is {own} on 0 and {theirs} on {rank}."
                )
    for rank in headers:
        links.send(rank, {})
