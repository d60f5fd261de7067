"""Sample text for GPTQ: reading it, and gathering the inputs that it gives each linear layer."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from kit.errors import KitError
from kit.model.changes import evaluating, pre_hooks
from kit.model.parts import find_decoder, find_outer, layer_stack
from kit.model.tokens import TokenIds, as_documents, encode_text

WINDOW = 512
MOST_TOKENS = 2**18
Calibration = str | Sequence[str] | TokenIds


def calibration_ids(
    model: nn.Module, calibration: Calibration, tokenizer: PreTrainedTokenizerBase | None
) -> Tensor:
    """A text, texts, documents or token ids, cut into windows [n, at most WINDOW]."""
    texts = _texts_in(calibration)
    if texts:
        if tokenizer is None:
            tokenizer = _own_tokenizer(model)
        calibration = [token for text in texts for token in encode_text(tokenizer, text)]
    try:
        ids = torch.cat(as_documents(model, calibration))
    except KitError as error:
        message = f"calibration must be a text, a list of texts, or token ids. {error}"
        raise KitError(message) from error
    if not 2 <= len(ids) <= MOST_TOKENS:
        raise KitError(
            f"calibration has {len(ids):,} tokens. Give 2 to {MOST_TOKENS:,}. "
            "About 8,000 work well."
        )
    longest = getattr(find_decoder(model).config, "max_position_embeddings", None) or WINDOW
    window = min(WINDOW, len(ids), longest)
    count = len(ids) // window
    return ids[: count * window].view(count, window)


def _texts_in(calibration: Calibration) -> list[str]:
    """Empty, unless `calibration` is a text or a list of nothing but texts."""
    if isinstance(calibration, str):
        return [calibration]
    if not isinstance(calibration, list | tuple):
        return []
    texts = [one for one in calibration if isinstance(one, str)]
    return texts if len(texts) == len(calibration) else []


def _own_tokenizer(model: nn.Module) -> PreTrainedTokenizerBase:
    problem = "Calibration text needs the model's tokenizer. Pass tokenizer=, or give token ids."
    source = find_outer(model).name_or_path
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        raise KitError(problem) from error
    if len(tokenizer) < 256:  # what transformers makes of a folder with no vocabulary
        raise KitError(problem)
    return tokenizer


def calibrate(
    model: nn.Module,
    ids: Tensor,
    linears: Mapping[str, nn.Module],
    replace: Callable[[str, Tensor | None], None],
) -> None:
    """Call `replace(name, hessian)` for each of `linears`, before its layer passes its output on.

    So each layer sees the errors of those before it. An expert that gets no token has no Hessian.
    """
    names = {linear: name for name, linear in linears.items()}
    hessians: dict[nn.Module, Tensor] = {}

    def accumulate(linear: nn.Module, args: tuple[Tensor], _: object) -> None:
        x = args[0].flatten(0, -2).float()
        hessians[linear] = x.T @ x + hessians.get(linear, 0)
        if not hessians[linear].isfinite().all():
            raise KitError(
                f"Calibration gives {names[linear]} inputs that are not finite. "
                "Try the model in float32."
            )

    def on_entry(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        inside = [module for module in layer.modules() if module in names]
        with pre_hooks(inside, accumulate):
            layer.forward(*args, **kwargs)
        for linear in inside:
            replace(names[linear], hessians.pop(linear, None))

    with evaluating(model), pre_hooks(layer_stack(model), on_entry):
        find_decoder(model)(input_ids=ids, use_cache=False)
