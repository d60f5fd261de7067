"""The model that a config builds, with its weights on the meta device.

It takes no memory, and shows every shape. A forward pass on it shows what each layer caches and
what its output depends on. Configs say these things in as many ways as there are families, and a
pass with no data costs milliseconds.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    Cache,
    DynamicCache,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.cache_utils import CacheLayerMixin

from kit.config.overrides import per_layer_lists
from kit.config.own_keys import alter_layers, is_altered
from kit.config.spec import LayerCache
from kit.errors import KitError
from kit.internals import BUILDING, graph_leaves, modeling_module, quietly
from kit.model.changes import temporarily
from kit.model.parts import find_decoder, layer_stack, moe_modules, plain_attributes
from kit.model.rope import rope_modules

Output = Tensor | tuple[Tensor, ...]  # of a layer or of a rotary module


def model_class_for(config: PreTrainedConfig) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The class that transformers' auto classes would choose, and its part of `config`."""
    if config.is_encoder_decoder:
        raise KitError(
            f"{config.model_type} is an encoder-decoder model, and the kit works on decoders."
        )
    config_class = type(config).__bases__[0] if is_altered(config) else type(config)
    for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING):
        if config_class in mapping:
            model_class = mapping[config_class]
            return model_class, _part_for(model_class, config)

    # The text half of some multimodal models saves under a type that the auto classes do not list.
    module = modeling_module(config_class)
    members = {} if module is None else vars(module)
    for name, member in members.items():
        if name.endswith("ForCausalLM") and member.config_class is config_class:
            return member, config
    raise KitError(
        f"transformers has no class that generates text from a {config.model_type} config."
    )


def _part_for(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedConfig:
    """`config`, or its text part for a class that takes only that."""
    text = config.get_text_config()
    if text is config or model_class.config_class is not type(text):
        return config
    text = copy.deepcopy(text)
    text.name_or_path = config.name_or_path
    text.dtype = text.dtype or config.dtype
    if getattr(config, "quantization_config", None):
        text.quantization_config = config.quantization_config
    return text


def empty_model(
    config: PreTrainedConfig,
    dtype: torch.dtype = torch.bfloat16,
    attn_implementation: str | None = "eager",
) -> PreTrainedModel:
    """A model for a copy of `config`, in eval mode, with every tensor on the meta device."""
    model_class, config = model_class_for(copy.deepcopy(config))
    config._attn_implementation = attn_implementation
    parts = [getattr(config, name) for name in config.sub_configs]
    for part in (config, *parts):
        if part is not None:
            part.dtype = dtype
    text = config.get_text_config()
    pad_token_id = getattr(text, "pad_token_id", None) or 0
    if pad_token_id >= getattr(text, "vocab_size", torch.inf):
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
    strays = {
        name: weight.to("meta") for name, weight in model.named_parameters() if not weight.is_meta
    }
    model.load_state_dict(strays, strict=False, assign=True)
    return model.eval()


def placeholder(like: Tensor) -> Tensor:
    """Zeros of the shape and dtype of `like`, which take no memory."""
    return torch.zeros((), dtype=like.dtype).expand(like.shape)


def signature(layer: nn.Module) -> str:
    """What a layer is made of: its weights' shapes, and its settings apart from its own number."""
    settings = [
        (name, type(module).__name__, plain_attributes(module) | {"layer_idx": 0})
        for name, module in layer.named_modules()
    ]
    shapes = [(name, weight.shape) for name, weight in layer.named_parameters()]
    return repr((settings, shapes))


@dataclass(frozen=True)
class MetaPass:
    """What a pass without data shows of a model's layers."""

    rotates: tuple[bool, ...]
    # None where they do not grow in step with the length.
    caches: tuple[LayerCache, ...] | None
    # Whether each layer takes the output of the one before it, and nothing else from earlier ones.
    is_chain: bool


def run_on_meta(model: PreTrainedModel) -> MetaPass:
    """Run an empty model on one token and on two.

    A model whose code needs its tensors' values raises `KitError`.
    """
    model.requires_grad_(False)
    # Some models read the values of a mask, and others those of the token ids if they have no mask.
    try:
        return _run_twice(model, masked=False)
    except KitError:
        return _run_twice(model, masked=True)


def _run_twice(model: PreTrainedModel, *, masked: bool) -> MetaPass:
    with quietly(), torch.inference_mode(False), torch.enable_grad(), torch.device("meta"):
        try:
            after_one = _Pass(model).run(1, masked=masked)
            last_pass = _Pass(model)
            after_two = last_pass.run(2, masked=masked)
        except Exception as error:  # the model's own code may raise anything
            raise KitError(
                f"{type(model).__name__} cannot run without its weights ({error!r:.120})."
            ) from error

    stand_ins = last_pass.stand_ins
    caches = None
    if _grows_in_step(after_one, last_pass.kinds) and _grows_in_step(after_two, last_pass.kinds):
        caches = _layer_caches(after_one, after_two, stand_ins)
    return MetaPass(
        rotates=tuple(last_pass.rotates.get(index, False) for index in stand_ins),
        caches=caches,
        is_chain=last_pass.is_chain and last_pass.outputs.keys() == set(stand_ins),
    )


class _Pass:
    """One pass, in which autograd's graph shows what each layer read.

    Only two layers of each kind really run. `stand_ins` says which one runs for each layer.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.decoder = find_decoder(model)
        self.layers = layer_stack(model)
        self.kinds = _layer_kinds(self.layers, self.decoder.config)
        if len(self.layers) == self.decoder.config.num_hidden_layers:
            self.stand_ins = _stand_ins(self.kinds)
        else:
            self.stand_ins = list(range(len(self.layers)))
        self.outputs: dict[int, Output] = {}
        self.rotates: dict[int, bool] = {}
        self.tables: list[Tensor] = []
        self.last_hidden: Tensor | None = None
        self.is_chain = True

    def run(self, tokens: int, *, masked: bool) -> Cache | None:
        """The cache after `tokens` tokens."""
        forwards: dict[nn.Module, Callable[..., Output]] = {}
        for module in rope_modules(self.decoder).values():
            forwards[module] = partial(self._make_tables, module)
        # The experts would read the router's choices.
        for module in moe_modules(self.decoder):
            forwards[module.get_submodule("experts")] = lambda hidden, *_, **__: hidden
        for index, layer in enumerate(self.layers):
            forwards[layer] = partial(self._run_layer, index, layer.forward)

        ids = torch.zeros(1, tokens, dtype=torch.long)
        mask = torch.ones_like(ids) if masked else None
        embedding = self.decoder.get_input_embeddings()
        with (
            temporarily([(module, "forward", forward) for module, forward in forwards.items()]),
            embedding.register_forward_hook(lambda _, __, output: _as_leaf(output).clone()),
        ):
            output = self.decoder(input_ids=ids, attention_mask=mask, use_cache=True)
        return next((value for value in output.values() if hasattr(value, "layers")), None)

    def _make_tables(self, rope: nn.Module, *args: Tensor | str, **kwargs: Tensor | str) -> Output:
        """On the CPU, because dynamic scalings read the values of the positions."""
        with torch.device("cpu"):
            args, kwargs = tree_map_only(Tensor, _zeros_on_cpu, (args, kwargs))
            tables = type(rope)(rope.config)(*args, **kwargs)
        tables = tree_map_only(Tensor, lambda table: _as_leaf(table.to("meta")), tables)
        self.tables += tree_leaves(tables)
        return tables

    def _run_layer(
        self, index: int, forward: Callable[..., Output], *args: Tensor, **kwargs: Tensor
    ) -> Output:
        given = args[0] if args else kwargs.pop("hidden_states")
        follows_last = self.last_hidden is None or given is self.last_hidden
        self.is_chain &= follows_last and given.ndim == 3
        if self.stand_ins[index] == index:
            hidden = _as_leaf(given)
            self.outputs[index] = forward(hidden, *args[1:], **kwargs)
            self._note_what_was_read(index, hidden)
        output = self.outputs[self.stand_ins[index]]
        self.last_hidden = tree_leaves(output)[0]
        return output

    def _note_what_was_read(self, index: int, hidden: Tensor) -> None:
        result = tree_leaves(self.outputs[index])[0]
        read = {id(leaf) for leaf in graph_leaves(result) if leaf is not hidden}
        tables = {id(table) for table in self.tables}
        self.rotates[index] = bool(read & tables)
        self.is_chain &= read <= tables


def _layer_kinds(layers: nn.ModuleList, config: PreTrainedConfig) -> list[str]:
    """A description of each layer, which is the same for layers that are built and set up alike."""
    lists = per_layer_lists(vars(config), len(layers), slice(None)).values()
    return [
        repr((signature(layer), [entries[index] for entries in lists]))
        for index, layer in enumerate(layers)
    ]


def _stand_ins(kinds: Sequence[str]) -> list[int]:
    """The first two layers of a kind stand for themselves, and the second also for all others."""
    running = defaultdict[str, list[int]](list)
    stand_ins = []
    for index, kind in enumerate(kinds):
        if len(running[kind]) < 2:
            running[kind].append(index)
        stand_ins.append(running[kind][-1])
    return stand_ins


def _as_leaf(tensor: Tensor) -> Tensor:
    """`tensor`, detached, as a leaf of a new autograd graph."""
    return tensor.detach().requires_grad_()


def _zeros_on_cpu(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=like.dtype, device="cpu")


def _grows_in_step(cache: Cache, kinds: Sequence[str]) -> bool:
    """Whether each token adds as much to `cache` as the one before, up to any window."""
    if type(cache) is not DynamicCache or any("compressed" in kind for kind in kinds):
        return False
    return not any(getattr(layer, "compression_tails", None) for layer in cache.layers)


def _layer_caches(
    after_one: Cache, after_two: Cache, stand_ins: Sequence[int]
) -> tuple[LayerCache, ...]:
    # A model that runs its layers several times has more cache layers than layers, and skips none.
    count = len(after_two.layers)
    indices = [*stand_ins, *range(len(stand_ins), count)]
    return tuple(
        _layer_cache(after_one.layers[index], after_two.layers[index])
        for index in indices
        if index < count
    )


def _layer_cache(after_one: CacheLayerMixin, after_two: CacheLayerMixin) -> LayerCache:
    half_after_one, fp32_after_one = _numbers_held(after_one)
    half_after_two, fp32_after_two = _numbers_held(after_two)
    half_per_token = half_after_two - half_after_one
    fp32_per_token = fp32_after_two - fp32_after_one
    return LayerCache(
        per_token=half_per_token + fp32_per_token,
        most_tokens=getattr(after_two, "sliding_window", None),
        state=half_after_one - half_per_token,
        fp32_state=fp32_after_one - fp32_per_token,
    )


def _numbers_held(layer: CacheLayerMixin) -> tuple[int, int]:
    """How many floats a cache layer holds in the model's half type, and how many in fp32."""
    tensors = [leaf for leaf in tree_leaves(vars(layer)) if isinstance(leaf, Tensor)]
    floats = sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())
    fp32 = sum(tensor.numel() for tensor in tensors if tensor.dtype == torch.float32)
    return floats - fp32, fp32
