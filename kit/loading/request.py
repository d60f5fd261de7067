"""The arguments of a loader, and what follows from them before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import GenerationConfig

from kit.checkpoint import ADAPTER_CONFIG, Checkpoint, open_checkpoint, read_json
from kit.config.open_config import OpenedConfig, open_config
from kit.config.presets import find_preset
from kit.config.skeleton import Skeleton, empty_model, skeleton_of
from kit.devices import choose_device, choose_dtype
from kit.dtypes import dtype_name
from kit.errors import KitError
from kit.loading.chatglm_tokenizer import CHATGLM3_STOPS
from kit.loading.repairs import repair_config, repair_generation_config

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class Request:
    source: Any
    dtype: Any = "auto"
    device: Any = "auto"
    quantize: str | None = None
    adapter: Any = None
    attn_implementation: str | None = None
    family: str | None = None
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    overrides: Mapping[str, Any] | None = None
    prefix: Any = None
    layers: int | None = None
    stream: bool = False
    device_map: Any = None
    max_memory: Mapping[Any, Any] | None = None
    offload_folder: Any = None
    repairs: list[str] = field(default_factory=list)

    @property
    def placement(self) -> dict[str, Any]:
        """The options for accelerate, if any is given."""
        given = {"max_memory": self.max_memory and dict(self.max_memory), "offload_folder": self.offload_folder}
        return {"device_map": self.device_map or "auto", **given} if self.device_map or any(given.values()) else {}

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = open_checkpoint(self.source, self.revision, self.token)
        if find_preset(self.source) and not checkpoint.is_local:
            raise KitError(f"{self.source!r} is a preset, which has no weights. Give the model's Hub id or its folder.")
        return checkpoint

    @cached_property
    def opened(self) -> OpenedConfig:
        """The checkpoint's config, with the overrides and the repairs."""
        opened = open_config(self.checkpoint, family=self.family, overrides=self.overrides)
        opened.config.name_or_path = self.checkpoint.name  # by which transformers chooses some tokenizers
        self.repairs.extend(opened.repairs)
        repair_config(opened.config.get_text_config(), self.repairs)
        return opened

    @cached_property
    def skeleton(self) -> Skeleton:
        """The whole model without its weights."""
        check_loadable(self.opened)
        return skeleton_of(empty_model(self.opened.config, self.torch_dtype, "eager"))

    @property
    def torch_dtype(self) -> Any:
        saved = self.opened.config.dtype or self.opened.config.get_text_config().dtype
        return choose_dtype(self.dtype, dtype_name(saved), choose_device(self.device))

    @cached_property
    def has_own_adapter(self) -> bool:
        """Whether an adapter lies beside the model's weights."""
        return self.checkpoint.find(ADAPTER_CONFIG, absent_if_offline=True) is not None

    @cached_property
    def adapter_checkpoint(self) -> Checkpoint | None:
        """The adapter that was asked for or, as in transformers, the one in the model's own folder."""
        if self.adapter is not None:
            return open_checkpoint(self.adapter, token=self.token)
        if self.has_own_adapter and not self.checkpoint.is_local:
            base = read_json(self.checkpoint.find(ADAPTER_CONFIG)).get("base_model_name_or_path")  # type: ignore[arg-type]
            raise KitError(
                f"{self.checkpoint.name!r} holds an adapter, and any weights beside it may have it merged in already. "
                f"For what transformers loads, use kit.load({base!r}, adapter={self.checkpoint.name!r})."
            )
        return self.checkpoint if self.has_own_adapter else None

    def generation_config(self) -> Any:
        """From generation_config.json or, for a checkpoint from before that file, the options in config.json."""
        checkpoint, config, text = self.checkpoint, self.opened.config, self.opened.config.get_text_config()
        settings = {key: getattr(text, key, None) for key in TOKEN_IDS}
        settings |= {key: getattr(config, key) for key in TOKEN_IDS if getattr(config, key, None) is not None}
        if path := checkpoint.find("generation_config.json", absent_if_offline=True):
            settings |= read_json(path)
        elif checkpoint.find(checkpoint.config_name):
            options = vars(GenerationConfig()).keys() - {"use_cache"}
            settings = {key: value for key, value in checkpoint.config().items() if key in options} | settings
        if self.opened.translation.layout.startswith("chatglm3") and settings["eos_token_id"] == CHATGLM3_STOPS[0]:
            settings["eos_token_id"] = list(CHATGLM3_STOPS)  # its own code adds the two roles that end a reply
        return repair_generation_config(settings, text.vocab_size, self.repairs)


def check_loadable(opened: OpenedConfig) -> None:
    reasons = list(opened.translation.unsupported)
    if opened.translation.layout in ("qwen", "internlm2"):
        reasons.insert(0, "transformers has no class for its checkpoints, and their own code is never run")
    if reasons:
        raise KitError(
            f"This {opened.family} model cannot be loaded: {'; '.join(reasons)}. read_spec still works on it."
        )
