"""The model that a config builds, with its weights on the meta device. It takes no memory, and shows every shape.

A forward pass on it shows what each layer caches and what its output depends on. Configs say these things in as many
ways as there are families, and a pass with no data costs milliseconds.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    DynamicCache,
    PreTrainedConfig,
    PreTrainedModel,
)

from kit.config.overrides import per_layer_lists
from kit.config.own_keys import alter_layers, is_altered
from kit.config.spec import LayerCache
from kit.errors import KitError
from kit.internals import BUILDING, graph_leaves, modeling_module, quietly
from kit.model.changes import temporarily
from kit.model.parts import find_decoder, layer_stack, moe_modules, plain_attributes
from kit.model.rope import rope_modules


def model_class_for(config: PreTrainedConfig) -> tuple[Any, Any]:
    """The class that transformers' auto classes would choose, and the part of `config` that it takes."""
    config_class: Any = type(config).__base__ if is_altered(config) else type(config)
    if config.is_encoder_decoder:
        raise KitError(
            f"{config.model_type} is an encoder-decoder model, and the kit works on decoders."
        )
    for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING):
        if config_class in mapping:
            model_class, text = mapping[config_class], config.get_text_config()
            if text is config or model_class.config_class is not type(text):
                return model_class, config
            text = copy.deepcopy(text)
            text.name_or_path, text.dtype = config.name_or_path, text.dtype or config.dtype
            if getattr(config, "quantization_config", None):
                text.quantization_config = config.quantization_config
            return model_class, text
    # The text half of some multimodal models saves under a type that the auto classes do not list.
    for name, member in vars(modeling_module(config_class) or object).items():
        if name.endswith("ForCausalLM") and member.config_class is config_class:
            return member, config
    raise KitError(
        f"transformers has no class that generates text from a {config.model_type} config."
    )


def empty_model(
    config: PreTrainedConfig,
    dtype: torch.dtype = torch.bfloat16,
    attn_implementation: str | None = "eager",
) -> PreTrainedModel:
    """A model for a copy of `config`, in eval mode, with every tensor on the meta device."""
    model_class, config = model_class_for(copy.deepcopy(config))
    config._attn_implementation = attn_implementation
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    text = config.get_text_config()
    if (getattr(text, "pad_token_id", None) or 0) >= getattr(text, "vocab_size", torch.inf):
        text.pad_token_id = None  # nn.Embedding would refuse it
    with BUILDING, torch.device("meta"), ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        try:
            model = model_class(config)
        except Exception as error:  # a model's own checks raise many classes
            raise KitError(
                f"transformers cannot build {model_class.__name__} from this config: {error}"
            ) from error
        alter_layers(model)
    # torch.normal, for one, takes no notice of the default device.
    made = {
        name: weight.to("meta") for name, weight in model.named_parameters() if not weight.is_meta
    }
    model.load_state_dict(made, strict=False, assign=True)
    return model.eval()


def signature(layer: nn.Module) -> str:
    """What a layer is made of: its weights' shapes, and its modules' settings apart from its own number."""
    settings = [
        (name, type(one).__name__, plain_attributes(one) | {"layer_idx": 0})
        for name, one in layer.named_modules()
    ]
    return repr((settings, [(name, weight.shape) for name, weight in layer.named_parameters()]))


@dataclass(frozen=True)
class MetaPass:
    rotates: tuple[bool, ...]
    caches: tuple[LayerCache, ...] | None  # None where they do not grow in step with the length
    is_chain: (
        bool  # each layer takes the output of the one before it, and nothing else from earlier ones
    )


def run_on_meta(model: PreTrainedModel) -> MetaPass:
    """Run an empty model on one token and on two. A model whose code needs its tensors' values raises `KitError`."""
    model.requires_grad_(False)
    with quietly(), torch.inference_mode(False), torch.enable_grad(), torch.device("meta"):
        # Some models read the values of a mask, and others those of the token ids when they have no mask.
        for masked in (False, True):
            try:
                short, long = _Pass(model), _Pass(model)
                caches = short.run(1, masked=masked), long.run(2, masked=masked)
                break
            except Exception as error:  # the model's own code may raise anything
                if masked:
                    raise KitError(
                        f"{type(model).__name__} cannot run without its weights ({error!r:.120})."
                    ) from error
    rotates = tuple(long.rotates.get(index, False) for index in long.stand_ins)
    is_chain = long.is_chain and long.outputs.keys() == set(long.stand_ins)
    is_plain = all(type(cache) is DynamicCache for cache in caches) and "compressed" not in str(
        long.kinds
    )
    if not is_plain or any(getattr(layer, "compression_tails", None) for layer in caches[1].layers):
        return MetaPass(rotates, None, is_chain)
    # A model that runs its layers several times has more cache layers than layers, and then none was skipped.
    indices = long.stand_ins + list(range(len(long.stand_ins), len(caches[1].layers)))
    layers = [
        (caches[0].layers[index], caches[1].layers[index])
        for index in indices
        if index < len(caches[1].layers)
    ]
    return MetaPass(rotates, tuple(_measured(*pair) for pair in layers), is_chain)


class _Pass:
    """One pass, in which autograd's graph shows what each layer read. Only two layers of each kind really run."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.decoder, self.layers = find_decoder(model), layer_stack(model)
        config, count = self.decoder.config, len(self.layers)
        lists = per_layer_lists(vars(config), count, slice(None)).values()
        self.kinds = [
            (signature(layer), *(one[i] for one in lists)) for i, layer in enumerate(self.layers)
        ]
        alike, self.stand_ins = defaultdict[str, list[int]](list), []
        for index, kind in enumerate(map(repr, self.kinds)):
            alike[kind] += (
                [index] if len(alike[kind]) < 2 or count != config.num_hidden_layers else []
            )
            self.stand_ins.append(alike[kind][-1])
        self.outputs: dict[int, Any] = {}
        self.rotates: dict[int, bool] = {}
        self.tables: list[Tensor] = []
        self.last: Tensor | None = None
        self.is_chain = True

    def run(self, tokens: int, *, masked: bool) -> Any:
        """The cache after `tokens` tokens."""
        decoder, ids = self.decoder, torch.zeros(1, tokens, dtype=torch.long)
        forwards: dict[Any, Callable[..., object]] = {}
        for module in rope_modules(decoder).values():
            forwards[module] = partial(self._make_tables, module)
        for module in moe_modules(decoder):  # the experts would read the router's choices
            forwards[module.experts] = lambda hidden, *_, **__: hidden
        for index, layer in enumerate(self.layers):
            forwards[layer] = partial(self._run_layer, index, layer.forward)
        with (
            temporarily([(module, "forward", forward) for module, forward in forwards.items()]),
            decoder.get_input_embeddings().register_forward_hook(
                lambda _, __, out: _as_leaf(out).clone()
            ),
        ):
            output = decoder(
                input_ids=ids,
                attention_mask=torch.ones_like(ids) if masked else None,
                use_cache=True,
            )
        return next((value for value in output.values() if hasattr(value, "layers")), None)

    def _make_tables(self, rope: Any, *args: object, **kwargs: object) -> Any:
        """On the CPU, because dynamic scalings read the values of the positions."""
        with torch.device("cpu"):
            args, kwargs = tree_map_only(
                Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), (args, kwargs)
            )
            tables = type(rope)(rope.config)(*args, **kwargs)
        tables = tree_map_only(Tensor, lambda table: _as_leaf(table.to("meta")), tables)
        self.tables += tree_leaves(tables)
        return tables

    def _run_layer(self, index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.pop("hidden_states")
        self.is_chain &= given.ndim == 3 and (self.last is None or given is self.last)
        if self.stand_ins[index] == index:
            self.outputs[index] = forward(hidden := _as_leaf(given), *args[1:], **kwargs)
            read = {id(leaf) for leaf in graph_leaves(tree_leaves(self.outputs[index])[0])} - {
                id(hidden)
            }
            tables = set(map(id, self.tables))
            self.rotates[index], self.is_chain = (
                bool(read & tables),
                self.is_chain and read <= tables,
            )
        output = self.outputs[self.stand_ins[index]]
        self.last = tree_leaves(output)[0]
        return output


def _as_leaf(tensor: Tensor) -> Tensor:
    """`tensor`, detached, as a leaf of a new autograd graph."""
    return tensor.detach().requires_grad_()


def _measured(after_one: object, after_two: object) -> LayerCache:
    def numbers(layer: object, *, in_fp32: bool) -> int:
        held = [
            one
            for one in tree_leaves(vars(layer))
            if isinstance(one, Tensor) and one.is_floating_point()
        ]
        return sum(one.numel() for one in held if (one.dtype == torch.float32) == in_fp32)

    half, full = (
        [numbers(layer, in_fp32=flag) for layer in (after_one, after_two)] for flag in (False, True)
    )
    per_token = half[1] - half[0] + full[1] - full[0]
    return LayerCache(
        per_token,
        getattr(after_two, "sliding_window", None),
        2 * half[0] - half[1],
        2 * full[0] - full[1],
    )


def placeholder(like: Tensor) -> Tensor:
    """Zeros of the shape and dtype of `like`, which take no memory."""
    return torch.zeros((), dtype=like.dtype).expand(like.shape)
