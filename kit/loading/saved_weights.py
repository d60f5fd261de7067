"""A checkpoint's tensors under the names, and in the layout, that a model has in memory.

The renames and the fusing of experts are transformers' own, so that a part of a model gets the same weights as the
whole. Unlike `from_pretrained`, this opens only the files that hold a wanted tensor.
"""

import copy
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from kit.checkpoint import Checkpoint, names_in, tensors_in
from kit.config.foreign import Translation
from kit.config.skeleton import Skeleton
from kit.errors import KitError
from kit.loading.convert_weights import PREFIX_ENCODER, Tensors, chatglm_name, from_chatglm, is_chatglm, prefix_tensors
from kit.loading.selection import Selection
from kit.quantization.saved_format import is_packed

# Buffers that old code saved, and that today's classes compute.
DISCARDED = re.compile(r"\.(inv_freq|(attn|attention)\.(masked_)?bias|causal_mask)$")


class SavedWeights:
    """`skeleton` is the whole model. `prefix` holds the tensors of a tuned prefix that was saved on its own."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        translation: Translation,
        skeleton: Skeleton,
        prefix: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.checkpoint, self.translation, self.skeleton, self.prefix = checkpoint, translation, skeleton, prefix or {}
        model = skeleton.model
        # The kit saves packed layers under the names that they have in memory.
        packed = is_packed(getattr(model.config, "quantization_config", None))
        transforms = [] if packed else get_model_conversion_mapping(model)
        self._renames = [one for one in transforms if isinstance(one, WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, WeightConverter)]
        self._expected = model.state_dict()
        self._ignored = [DISCARDED, *map(re.compile, model._keys_to_ignore_on_load_unexpected or ())]
        self._target = cache(self._find_target)
        self._names_in = cache(names_in)

    def wanted_by(self, selection: Selection | None) -> Callable[[str], bool]:
        """A test of whether a saved name is needed. None stands for the whole model."""

        def wanted(name: str) -> bool:
            native = self._target(name)[0]
            if native not in self._expected and any(pattern.search(name) for pattern in self._ignored):
                return False
            if selection is None:
                return True
            if any(pattern.search(name) for pattern in selection.ignore):
                return False
            return bool(selection.blocks) if name.startswith(PREFIX_ENCODER) else selection.holds(native)

        return wanted

    def native_names(self, selection: Selection | None) -> list[str]:
        """The native name of each saved tensor that `selection` needs."""
        wanted = self.wanted_by(selection)
        names = itertools.chain.from_iterable(map(self._names_in, self.checkpoint.weight_files(wanted)))
        return [self._target(name)[0] for name in names if wanted(name)]

    def read(self, selection: Selection | None) -> Iterator[tuple[str, Tensor]]:
        """The tensors of `selection`, each valid until the next one."""
        wanted, config = self.wanted_by(selection), self.skeleton.model.config
        paths = self.checkpoint.weight_files(wanted)
        tensors: Tensors = itertools.chain.from_iterable(tensors_in(path, wanted) for path in paths)
        if is_chatglm(self.translation):
            tensors = from_chatglm(config, self.translation, tensors, self.prefix)
        else:
            tensors = self._converted(tensors, Counter(self.native_names(selection)))
        for name, tensor in itertools.chain(tensors, prefix_tensors(config, self.prefix) if self.prefix else ()):
            if selection is None or selection.holds(name):  # a tuned prefix comes for all layers at once
                yield name, tensor

    def _find_target(self, name: str) -> tuple[str, str | None]:
        """The native name, and the pattern of the converter that takes this tensor, if one does."""
        if is_chatglm(self.translation):
            return chatglm_name(name), None
        if self.translation.layout == "gpt_neox_13b":
            name = re.sub(r"norm\.scale$", "norm.weight", name)
        model = self.skeleton.model
        target = rename_source_key(name, self._renames, self._converters, model.base_model_prefix, self._expected)
        if target[0] in self._expected:
            return target
        if name.startswith(("embed_out.", "lm_head.")):  # GPT-NeoX's name for its head varies by version
            return re.sub(r"^\w+", "embed_out" if "embed_out.weight" in self._expected else "lm_head", name), None
        return name if name in self._expected else target[0], None

    def _converted(self, tensors: Tensors, counts: Mapping[str, int]) -> Iterator[tuple[str, Tensor]]:
        """`counts` says how many saved tensors make up each native one."""
        waiting = defaultdict[str, dict[str, Tensor]](dict)
        for name, tensor in tensors:
            native, pattern = self._target(name)
            if pattern is None:
                yield native, tensor
                continue
            waiting[native][name] = tensor
            if len(waiting[native]) == counts[native]:
                yield from self._convert(native, pattern, waiting.pop(native))

    def _convert(self, native: str, pattern: str, sources: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
        converter: Any = copy.deepcopy(
            next(one for one in reversed(self._converters) if pattern in one.source_patterns)
        )
        for name in sorted(sources, key=dot_natural_key):
            converter.add_tensor(native, name, self._target(name)[1], sources[name])
        try:
            made = converter.convert(native, model=self.skeleton.model, config=self.skeleton.model.config)
        except Exception as error:  # transformers' operations raise several classes
            raise KitError(f"The saved tensors of {native} are incomplete, or differ in shape: {error}") from error
        return [(name, tensor[0] if isinstance(tensor, list) else tensor) for name, tensor in made.items()]
