"""A loader's arguments, and the configs that follow from them before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils.quantization_config import QuantizationConfigMixin

from kit.checkpoint import ADAPTER_CONFIG, WEIGHT_NAMES, Checkpoint, open_checkpoint, read_json
from kit.config.empty_model import empty_model
from kit.config.open_config import OpenedConfig, open_config
from kit.config.own_keys import set_patch_keys
from kit.config.presets import find_preset
from kit.devices import Device, DType, choose_device, choose_dtype, dtype_name
from kit.errors import KitError
from kit.loading.glm_tokenizer import CHATGLM3_STOPS
from kit.loading.repairs import fill_generation_config, repair_config
from kit.training.save_folder import ADAPTER_SETTINGS, fingerprint, settings_in
from kit.training.saved_patches import SavedPatches, read_patches
from kit.writing import PathLike

DeviceMap = str | Mapping[str, Device | int]
MaxMemory = Mapping[str | int, str | int]
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class Request:
    """The arguments of `load`. `repairs` collects the lines for the report as the load goes on."""

    source: PathLike
    dtype: DType = "auto"
    device: Device = "auto"
    quantize: str | Literal[False] | None = None
    adapter: PathLike | None = None
    attn_implementation: str | None = None
    family: str | None = None
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    overrides: Mapping[str, object] | None = None
    prefix: PathLike | None = None
    layers: int | None = None
    stream: bool = False
    device_map: DeviceMap | None = None
    max_memory: MaxMemory | None = None
    offload_folder: PathLike | None = None
    repairs: list[str] = field(default_factory=list)

    def in_float32(self) -> Self:
        """The same request in float32, with a config of its own and at the same commit."""
        again = replace(self, dtype="float32", repairs=[])
        vars(again)["checkpoint"] = self.checkpoint
        return again

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = open_checkpoint(self.source, self.revision, self.token)
        if find_preset(self.source) and not checkpoint.is_local:
            raise KitError(
                f"{self.source!r} is a preset, which has no weights. Give the model's Hub id or "
                "its folder."
            )
        return checkpoint

    @cached_property
    def opened(self) -> OpenedConfig:
        """The checkpoint's config, with the overrides and the repairs."""
        opened = open_config(self.checkpoint, family=self.family, overrides=self.overrides)
        # transformers chooses some tokenizers by this name.
        opened.config.name_or_path = self.checkpoint.name
        self.repairs.extend(opened.repairs)
        self.repairs.extend(repair_config(opened.config.get_text_config()))
        set_patch_keys(opened.config, {})  # they become patches, which can be undone
        return opened

    @cached_property
    def patches(self) -> SavedPatches:
        """The remapping and the ablations that the checkpoint was saved with."""
        if self.checkpoint.find(self.checkpoint.config_name) is None:
            return SavedPatches()
        values = self.checkpoint.config()
        text_values = values.get("text_config")
        if isinstance(text_values, dict):
            values |= text_values
        return read_patches(values, self.opened.config.get_text_config(), self.opened.origin)

    @cached_property
    def empty(self) -> PreTrainedModel:
        """The whole model without its weights."""
        check_loadable(self.opened)
        return empty_model(self.opened.config, self.torch_dtype)

    @property
    def torch_dtype(self) -> torch.dtype:
        saved = self.opened.config.dtype or self.opened.config.get_text_config().dtype
        return choose_dtype(self.dtype, dtype_name(saved), choose_device(self.device))

    @property
    def quantization_config(self) -> dict[str, object] | QuantizationConfigMixin | None:
        return getattr(self.opened.config, "quantization_config", None)

    @property
    def placement(self) -> dict[str, object]:
        """The options for accelerate, if any is given."""
        if not (self.device_map or self.max_memory or self.offload_folder):
            return {}
        return {
            "device_map": self.device_map or "auto",
            "max_memory": dict(self.max_memory) if self.max_memory else None,
            "offload_folder": self.offload_folder,
        }

    @cached_property
    def _own_adapter_config(self) -> Path | None:
        return self.checkpoint.find(ADAPTER_CONFIG, absent_if_offline=True)

    @property
    def has_own_adapter(self) -> bool:
        """Whether an adapter lies beside the model's weights."""
        return self._own_adapter_config is not None

    @cached_property
    def adapter_checkpoint(self) -> Checkpoint | None:
        """The adapter that was asked for or, as in transformers, the one in the model's folder."""
        if self.adapter is not None:
            return open_checkpoint(self.adapter, token=self.token)
        if self._own_adapter_config is None:
            return None
        name = self.checkpoint.name
        if not self.checkpoint.is_local:
            base = read_json(self._own_adapter_config).get("base_model_name_or_path")
            raise KitError(
                f"{name!r} holds an adapter, and any weights beside it may have it merged in "
                f"already. For what transformers loads, use kit.load({base!r}, adapter={name!r})."
            )
        if _may_be_merged(Path(name)):
            raise KitError(
                f"{name!r} has an adapter beside weights that may have it merged in, so it could "
                f"be applied twice. If it is merged, move {ADAPTER_CONFIG} out of the folder. "
                f"If it is not, use kit.load({name!r}, adapter={name!r})."
            )
        return self.checkpoint

    def generation_config(self) -> GenerationConfig:
        """The checkpoint's generation config, repaired."""
        settings = self._generation_settings()
        is_chatglm3 = self.opened.translation.layout.startswith("chatglm3")
        if is_chatglm3 and settings["eos_token_id"] == CHATGLM3_STOPS[0]:
            # Its own code adds the two roles that end a reply.
            settings["eos_token_id"] = list(CHATGLM3_STOPS)
        config = GenerationConfig()
        vocab_size = self.opened.config.get_text_config().vocab_size
        self.repairs.extend(fill_generation_config(config, settings, vocab_size))
        return config

    def _generation_settings(self) -> dict[str, object]:
        """From generation_config.json or, for a checkpoint older than that file, config.json."""
        config = self.opened.config
        token_ids = {key: getattr(config, key, None) for key in TOKEN_IDS}
        for key in TOKEN_IDS:
            if token_ids[key] is None:
                token_ids[key] = getattr(config.get_text_config(), key, None)

        path = self.checkpoint.find("generation_config.json", absent_if_offline=True)
        if path is not None:
            return token_ids | read_json(path)
        if self.checkpoint.find(self.checkpoint.config_name) is None:
            return token_ids
        options = vars(GenerationConfig()).keys() - {"use_cache"}
        saved = {key: value for key, value in self.checkpoint.config().items() if key in options}
        return saved | token_ids


def _may_be_merged(folder: Path) -> bool:
    """False only if the folder's weights are known to be the base of the adapter beside them."""
    settings = settings_in(folder / ADAPTER_SETTINGS)
    if settings.get("beside"):
        return settings["beside"] != fingerprint(folder)

    weights = [folder / name for name in WEIGHT_NAMES if (folder / name).exists()]
    adapter_time = (folder / ADAPTER_CONFIG).stat().st_mtime
    weights_are_newer = any(path.stat().st_mtime > adapter_time for path in weights)

    base = str(read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"))
    names_this_folder = Path(base).resolve() == folder.resolve()
    predates_fingerprints = bool(settings) and "beside" not in settings
    return weights_are_newer or not (names_this_folder or predates_fingerprints)


def check_loadable(opened: OpenedConfig) -> None:
    reasons = []
    if opened.translation.layout in ("qwen", "internlm2"):
        reasons.append(
            "transformers has no class for its checkpoints, and their own code is never run"
        )
    reasons += opened.translation.unsupported
    if reasons:
        raise KitError(
            f"This {opened.family} model cannot be loaded: {'; '.join(reasons)}. "
            "read_spec still works on it."
        )
