"""A model whose layers are split over ranks.

Rank 0 has an ordinary model of the first layers, the embedding and the head. A hook before its final norm takes the
hidden states to each other rank in turn, so `generate` and the loss probes need to know nothing of it.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from kit.config.overrides import per_layer_lists
from kit.config.read_spec import describe
from kit.devices import Device, DType, choose_device, dtype_name
from kit.display.summaries import Summarized
from kit.distributed.messages import Links
from kit.errors import KitError, check_integer, check_number
from kit.loading.blocks import Blocks
from kit.loading.load import open_model
from kit.loading.request import Request
from kit.loading.selection import EVERYTHING, Selection, check_is_a_chain, select
from kit.model.parts import cache_keyword, find_decoder, layer_stack
from kit.model.quantized import scheme_of
from kit.model.state import update_state
from kit.patches.patch import SCALE_ROPE, active_patches, suspended
from kit.patches.scale_rope import RopePatch, active_changes, saved_rope_patch
from kit.writing import PathLike

# A rank ends as soon as its input closes, which it does however rank 0 dies. That holds during the slow imports too.
WORKER = f"""
import json, os, shutil, sys, threading
job = json.loads(sys.stdin.readline())
def end_with_rank_0():
    os.read(0, 1)
    shutil.rmtree(os.path.dirname(job["meeting"]), ignore_errors=True)
    os._exit(1)
threading.Thread(target=end_with_rank_0, daemon=True).start()
from {__name__} import _work
_work(job)
"""


class Split(Summarized):
    """`model` is on rank 0, and None elsewhere. Closing it, as a `with` block does, ends the other ranks."""

    def __init__(
        self, model: PreTrainedModel, links: Links, ranges: list[range], selection: Selection
    ) -> None:
        self.model, self.ranges, self._links, self._cleanup = model, ranges, links, ExitStack()
        self._ended: str | None = None if model else "This rank's work is done."
        if model is not None:
            decoder, self._scheme, self._last_keys = find_decoder(model), scheme_of(model), None
            decoder.register_forward_pre_hook(self._note_the_call, with_kwargs=True)
            model.get_submodule(selection.modules["norm"][0]).register_forward_pre_hook(
                self._go_round
            )
            decoder.register_forward_hook(self._add_the_other_states)
            model.requires_grad_(False).save_pretrained = self._refuse_to_save

    def __reduce__(self) -> Any:
        raise KitError("A split model cannot be copied or pickled: rank 0 has only its own layers.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self, error: str | None = None) -> None:
        if self._ended is None:
            self._ended = error or "It was closed."
            _dismiss(self._links, error)
        self._cleanup.close()

    def _note_the_call(self, decoder: PreTrainedModel, args: object, given: dict[str, Any]) -> Any:
        if self._ended:
            raise KitError(f"This split model has stopped. {self._ended}")
        patches = [
            patch.name for patch in active_patches(self.model) if not isinstance(patch, RopePatch)
        ]
        changed = {
            "quantize": scheme_of(self.model) != self._scheme,
            "an adapter": hasattr(self.model, "peft_config"),
        }
        if local := [*patches, *(name for name in changed if changed[name])]:
            raise KitError(
                f"A split model supports only scale_rope: {local[0]} would change rank 0's layers alone."
            )
        if given.get("output_attentions", decoder.config.output_attentions):
            raise KitError(
                "output_attentions would give only the layers of rank 0. Use kit.load_blocks for those."
            )
        self._wants_states = bool(
            given.get("output_hidden_states", decoder.config.output_hidden_states)
        )
        cache: Any = given.get(cache_keyword(decoder))
        self._past = int(cache.get_seq_length()) if cache is not None else 0
        reordered = self._past and cache.layers[0].keys is not self._last_keys
        if reordered or getattr(given.get("attention_mask"), "ndim", 2) != 2:
            raise KitError(
                "Each rank keeps one plain cache, so a split model supports no beam search, no static cache, and only "
                "one generation at a time."
            )
        self._cache, self._rope = cache, active_changes(self.model)
        self._inputs = {
            name: given[name]
            for name in ("attention_mask", "position_ids")
            if given.get(name) is not None
        }

    def _go_round(self, _: object, args: tuple[Tensor]) -> tuple[Tensor]:
        hidden, header = (
            args[0],
            {"past": self._past, "cached": self._cache is not None, "rope": self._rope},
        )
        self._states: list[Tensor] = []
        try:
            for rank in range(1, self._links.size):
                self._links.send(
                    rank, header | {"states": self._wants_states}, self._inputs | {"hidden": hidden}
                )
                hidden, *inputs = self._links.receive(rank, self._links.timeout)[1].values()
                self._states += inputs
        except BaseException as error:  # after an interrupt too, the ranks are out of step
            self.close(str(error) or "Rank 0 was interrupted. Load it again.")
            raise
        self._last_keys = None if self._cache is None else self._cache.layers[0].keys
        return (hidden,)

    def _add_the_other_states(self, _: object, __: Any, output: Any) -> None:
        """transformers lists each layer's input, and then the final states."""
        states, self._states = self._states, []
        if getattr(output, "hidden_states", None):
            output.hidden_states = (*output.hidden_states[:-1], *states, output.hidden_states[-1])

    def _refuse_to_save(self, *_: object, **__: Any) -> None:
        raise KitError("A split model cannot be saved: rank 0 has only its own layers.")

    def _summary(self) -> tuple[str, dict[str, Any]]:
        rows = {
            f"rank {rank}": f"layers {one.start} to {one.stop - 1}"
            for rank, one in enumerate(self.ranges)
        }
        return f"A model over {len(rows)} ranks" + (" (stopped)" if self._ended else ""), rows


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
    """Split a model's layers evenly over several processes: the ranks of `torchrun`, or `ranks` on this machine.

    On every rank but 0, this serves until rank 0 closes the split. Ranks wait `timeout` seconds for each other to
    join and for a pass, and `idle_timeout` for loading and between passes. They must agree on `name` and the spec.
    """
    loading: dict[str, Any] = {
        "source": source,
        "dtype": dtype_name(dtype),
        "device": str(device),
        "quantize": quantize,
        "family": family,
        "revision": revision,
        "token": token,
        "overrides": overrides,
    }
    job = {
        "loading": loading,
        "name": name,
        "timeout": check_number("timeout", timeout, above=0),
        "idle_timeout": check_number("idle_timeout", idle_timeout, above=0),
    }
    if ranks is None:
        if "RANK" not in os.environ:
            raise KitError(
                "Pass ranks= to start them on this machine, or run this script under torchrun."
            )
        try:
            store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        except (RuntimeError, ValueError) as error:
            raise KitError(f"The ranks could not connect within {timeout:g} s: {error}") from error
        store = dist.PrefixStore(
            f"kit/{store.add(f'kit/splits/{rank}', 1)}", store
        )  # a script may split twice
        return _join(job, store, rank, size, loopback=False)

    size = check_integer("ranks", ranks, high=_count_layers(Request(**loading)))
    with ExitStack() as cleanup:
        meeting = str(Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "store"))
        for rank in range(1, size):
            cleanup.callback(_end, _start(job | {"meeting": meeting, "rank": rank, "size": size}))
        split = _join(job, dist.FileStore(meeting), 0, size, loopback=True)
        split._cleanup = cleanup.pop_all()
    return split


def model_name(source: str) -> str | None:
    """Petals' rule, under which copies in different accounts match. A folder has no name."""
    if os.path.isdir(source):
        return None
    return re.sub(r"(-hf)?$", "-hf", source.rpartition("/")[2].replace(".", "-"), count=1)


def _join(job: Mapping[str, Any], store: Any, rank: int, size: int, *, loopback: bool) -> Split:
    device = choose_device(job["loading"]["device"])
    if device.type == "cuda" and device.index is None:
        if (index := int(os.environ.get("LOCAL_RANK", rank))) >= torch.cuda.device_count():
            raise KitError(f'Rank {rank} has no GPU of its own. Use fewer ranks, or device="cpu".')
        torch.cuda.set_device(device := torch.device("cuda", index))
    links = Links(store, rank, size, device, job["timeout"], loopback=loopback)
    request = Request(**job["loading"] | {"device": device})
    try:
        _agree(links, _identity(request, job["name"]), job["idle_timeout"])
        layers = _count_layers(request)
        check_integer("the number of ranks", size, high=layers)
        ranges = [range(layers * i // size, layers * (i + 1) // size) for i in range(size)]
        selection = select(request.empty, ranges[rank], () if rank else EVERYTHING)
        model = open_model(request, selection)
        lists = per_layer_lists(vars(find_decoder(request.empty).config), layers, slice(None))
        update_state(model, whole_config=lists | {"num_hidden_layers": layers})
        _agree(links, {}, job["idle_timeout"])
        if rank:
            _serve(links, Blocks(model, selection), job["idle_timeout"])
    except BaseException as error:
        _dismiss(links, f"Rank {rank} stopped: {error or type(error).__name__}")
        raise
    return Split(None if rank else model, links, ranges, selection)


def _count_layers(request: Request) -> int:
    """Of a model that can be split. Rank 0 tells the others the length of the text from its own cache's keys."""
    check_is_a_chain(empty := request.empty, "load_split")
    layer_types = set(describe(request.opened).layer_types)
    if others := layer_types - {"full_attention", "sliding_attention", "chunked_attention"}:
        raise KitError(
            f"load_split cannot split {type(empty).__name__}, which has {min(others)} layers."
        )
    if not select(empty, 0).modules["norm"]:
        raise KitError(f"load_split cannot split a {type(empty).__name__} that has no final norm.")
    return len(layer_stack(empty))


def _identity(request: Request, name: str | None) -> dict[str, str]:
    spec, dtype = describe(request.opened), request.torch_dtype
    values = {
        "name": name or model_name(request.checkpoint.name),
        "dtype": dtype,
        "quantize": request.quantize,
    }
    values |= spec.table()["value"].to_dict() | {"windows": spec.windowed_layers}
    values |= {f"the RoPE of {kind}": vars(rope) for kind, rope in spec.ropes.items()}
    return {key: str(value) for key, value in values.items()}


def _agree(links: Links, own: dict[str, str], timeout: float) -> None:
    """A barrier, at which rank 0 compares every rank's values with its own."""
    if links.rank:
        links.send(0, own, timeout=timeout)
        links.receive(0, timeout)
        return
    reports = {rank: links.receive(rank, timeout)[0] for rank in range(1, links.size)}
    for rank, theirs in reports.items():
        if key := next((key for key in own if theirs.get(key) != own[key]), None):
            raise KitError(
                f"The ranks hold different models: {key} is {own[key]} on 0 and {theirs.get(key)} on {rank}."
            )
    for rank in reports:
        links.send(rank, {})


@torch.no_grad()
def _serve(links: Links, blocks: Blocks, idle_timeout: float) -> None:
    cache, rope, inputs = None, None, list[Tensor]()
    for layer in blocks.layers:
        layer.register_forward_hook(lambda _, args, __: inputs.append(args[0]))
    while "past" in (header := (message := links.receive(0, idle_timeout))[0]):
        if header["rope"] != rope:
            rope = header["rope"]
            (saved_rope_patch(blocks, rope) if rope else suspended(blocks, SCALE_ROPE))._apply()
        if header["past"] == 0:
            cache = blocks.new_cache() if header["cached"] else None
        outputs = [blocks(**message[1], cache=cache), *(inputs if header["states"] else ())]
        links.send(0, {}, {str(index): tensor for index, tensor in enumerate(outputs)})
        inputs.clear()


def _dismiss(links: Links, error: str | None) -> None:
    """Tell the other ranks that this one is stopping, and close the connections."""
    for peer in [0] if links.rank else range(1, links.size):
        with suppress(KitError):
            links.send(peer, {"error": error}, timeout=min(links.timeout, 5))
    links.close()


def _start(job: Mapping[str, object]) -> subprocess.Popen[bytes]:
    """In its own session, so that interrupting a notebook's cell does not reach it. The job may hold a token."""
    text, command = json.dumps(job, default=str).encode(), [sys.executable, "-c", WORKER]
    path = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    )
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": path},
        start_new_session=True,
    )
    assert process.stdin is not None
    process.stdin.write(text + b"\n")
    process.stdin.flush()
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _work(job: Mapping[str, Any]) -> None:
    with suppress(KitError):  # rank 0 reports it
        _join(job, dist.FileStore(job["meeting"]), job["rank"], job["size"], loopback=True)
