"""Running sample text through a model, and quantizing each layer as the text reaches it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from kit.errors import KitError
from kit.model.layers import blocks_of
from kit.model.parts import evaluating, find_decoder, find_outer, input_device

WINDOW = 512
MOST_TOKENS = 2**18


def calibration_ids(model: Any, calibration: Any, tokenizer: Any) -> Tensor:
    """A text, texts, documents or token ids, cut into windows [n, at most WINDOW]."""
    texts = [calibration] if isinstance(calibration, str) else calibration
    if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        rows = (tokenizer or _own_tokenizer(model))(list(texts), verbose=False)["input_ids"]
        calibration = [token for row in rows for token in row]
    elif isinstance(texts, list | tuple) and texts and all(getattr(one, "ndim", 0) == 1 for one in texts):
        calibration = [token for document in texts for token in document.tolist()]
    given = calibration if isinstance(calibration, Mapping) else {"input_ids": calibration}
    try:
        ids = torch.as_tensor(given["input_ids"])
        ids = ids[torch.as_tensor(given.get("attention_mask", torch.ones_like(ids))).bool()]
    except (TypeError, ValueError, RuntimeError, KeyError, IndexError) as error:
        raise KitError("calibration must be a text, a list of texts, or token ids in rows of one length.") from error
    config = find_decoder(model).config
    if not 2 <= len(ids) <= MOST_TOKENS:
        raise KitError(f"calibration has {len(ids):,} tokens. Give 2 to {MOST_TOKENS:,}. About 8,000 work well.")
    if ids.is_floating_point() or ids.min() < 0 or ids.max() >= config.vocab_size:
        raise KitError(f"calibration has ids outside this model's 0 to {config.vocab_size - 1:,}.")
    window = min(WINDOW, len(ids), getattr(config, "max_position_embeddings", None) or WINDOW)
    return ids[: len(ids) // window * window].view(-1, window).to(input_device(model), torch.long)


def calibrate(
    model: Any, ids: Tensor, linears: Mapping[str, nn.Module], replace: Callable[[str, Tensor | None], None]
) -> None:
    """Call `replace(name, hessian)` for each of `linears` in a block, before the block passes its output on.

    So each block sees the errors of those before it. An expert that no token reaches has no Hessian.
    """

    def on_entry(block: nn.Module, args: Any, kwargs: Any) -> None:
        inside, hessians = set(block.modules()), dict[str, Tensor]()
        names = [name for name, linear in linears.items() if linear in inside]
        with ExitStack() as stack:
            for name in names:
                stack.enter_context(linears[name].register_forward_pre_hook(partial(_accumulate, hessians, name)))
            block.forward(*args, **kwargs)
        for name in names:
            replace(name, hessians.pop(name, None))

    with ExitStack() as stack, evaluating(model):
        for block in blocks_of(model):
            stack.enter_context(block.register_forward_pre_hook(on_entry, with_kwargs=True))
        find_decoder(model)(input_ids=ids, use_cache=False)


def _accumulate(hessians: dict[str, Tensor], name: str, _: nn.Module, args: tuple[Tensor]) -> None:
    x = args[0].flatten(0, -2).float()
    hessians[name] = x.T @ x + hessians.get(name, 0)
    if not hessians[name].isfinite().all():
        raise KitError(f"The calibration text gives {name} inputs that are not finite. Try the model in float32.")


def _own_tokenizer(model: Any) -> Any:
    problem = "Calibration text needs the model's tokenizer. Pass tokenizer=, or give token ids."
    try:
        tokenizer = AutoTokenizer.from_pretrained(find_outer(model).name_or_path, trust_remote_code=False)
    except Exception as error:
        raise KitError(problem) from error
    if len(tokenizer) < 256:  # what transformers makes of a folder with no vocabulary
        raise KitError(problem)
    return tokenizer
