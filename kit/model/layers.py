"""`attention_layers`: the one description of a live model, for patches, probes and training."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from kit.errors import KitError
from kit.internals import forward_slot, is_partitioned
from kit.kernels.sdpa import fuses_grouped_heads, has_fused_kernel
from kit.model.changes import Bound
from kit.model.layer_choice import chosen_layers
from kit.model.parts import attention_modules, find_decoder, layer_stack, plain_attributes
from kit.model.rope import frequencies_of
from kit.model.short_pass import Findings, Heads, run_short_pass
from kit.rope.from_config import head_size

# The config keys that the kit's own patches and training change. No finding depends on them.
IGNORED_KEYS = re.compile(
    "^_|^kit_|training|rope_parameters|position_embeddings|n_positions|use_cache"
    "|gradient_checkpointing"
)
# Each decoder's findings, with the structure that it had then.
_KNOWN: WeakKeyDictionary[nn.Module, tuple[list[object], Findings]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer that has attention. `index` is its place in the text decoder's list."""

    index: int
    module: nn.Module
    attention: nn.Module
    heads: Heads
    decoder: PreTrainedModel = field(repr=False)

    @property
    def window(self) -> int | None:
        """The size of the layer's sliding window or chunks."""
        caches = DynamicCache(config=self.decoder.config).layers
        types = getattr(self.decoder.config, "layer_types", None)
        alike = [self.index]
        if types:  # a layer that shares the keys of an earlier one of its type has no cache
            alike.append(types.index(types[self.index]))
        for index in alike:
            if index < len(caches) and getattr(caches[index], "sliding_window", None):
                return caches[index].sliding_window
        return None

    @property
    def rope(self) -> nn.Module | None:
        """The rotary module, or None in a NoPE layer."""
        if self.heads.rope_module is None:
            return None
        return self.decoder.get_submodule(self.heads.rope_module)  # `scale_rope` may replace it

    def frequencies(self, length: int = 1) -> Tensor:
        """Each RoPE pair's frequency in a text of `length` tokens. The layer must have a `rope`."""
        rope = self.decoder.get_submodule(self.heads.rope_module)
        return frequencies_of(rope, self.heads.layer_type, length)


def attention_layers(model: nn.Module, chosen: int | Iterable[int] | None = None) -> list[Layer]:
    """The `chosen` layers in order, by default all that have attention.

    A negative index counts from the end. A hybrid's Mamba or linear layers have no attention. This
    refuses a model that cannot run on the kit's attention.
    """
    findings = inspect_attention(model)
    if findings.refusal:
        raise KitError(findings.refusal)
    decoder = find_decoder(model)
    stack = layer_stack(model)
    modules = attention_modules(model)
    return [
        Layer(index, stack[index], modules[index], findings.heads[index], decoder)
        for index in chosen_layers(chosen, len(stack), modules)
    ]


def inspect_attention(model: nn.Module) -> Findings:
    """What a short pass finds. It runs again once the model has changed, or if it failed."""
    decoder = find_decoder(model)
    modules = attention_modules(decoder)
    if not modules:
        return Findings(
            f"{type(decoder).__name__} has no attention that goes through transformers' attention "
            "interface."
        )
    if is_partitioned(decoder):  # it cannot run, so the config has to do
        heads = Heads(decoder.config.num_attention_heads, head_size(decoder.config))
        return Findings(heads=dict.fromkeys(modules, heads))
    structure = _structure(decoder)
    if decoder in _KNOWN:
        known_structure, findings = _KNOWN[decoder]
        if known_structure == structure:
            return findings
    try:
        findings = run_short_pass(decoder, modules)
    except KitError as error:
        return Findings(str(error))
    _KNOWN[decoder] = structure, findings
    return findings


def needs_kit_attention(model: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the model's SDPA would hold all scores there, and the kit's can stand in for it."""
    config = find_decoder(model).config
    if config._attn_implementation != "sdpa":
        return False
    heads = getattr(config, "num_attention_heads", None)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    like = torch.empty(0, device=device, dtype=dtype)
    if has_fused_kernel(device, dtype) and (kv_heads == heads or fuses_grouped_heads(like)):
        return False
    return inspect_attention(model).refusal is None


def _structure(decoder: PreTrainedModel) -> list[object]:
    """What the findings depend on, and a change by hand could alter. No patch alters any of it."""
    settings = vars(decoder.config).items()
    structure: list[object] = [
        (key, repr(value)) for key, value in settings if not IGNORED_KEYS.search(key)
    ]
    for module in decoder.modules():
        structure.append(type(module).forward)
        replaced = vars(module).get(forward_slot(module))
        is_the_kits = isinstance(replaced, Bound)
        structure.append(None if is_the_kits else getattr(replaced, "__code__", None))
        if "rope_type" not in vars(module):
            attributes = plain_attributes(module)
            attributes.pop("gradient_checkpointing", None)
            structure += attributes.items()
            structure += [weight.shape for weight in module.parameters(recurse=False)]
    return structure
