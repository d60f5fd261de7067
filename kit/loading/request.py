"""The arguments of a loader, and the repaired configs that follow from them before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from kit.checkpoint import ADAPTER_CONFIG, WEIGHT_NAMES, Checkpoint, open_checkpoint, read_json
from kit.config.empty_model import empty_model
from kit.config.open_config import OpenedConfig, open_config
from kit.config.own_keys import set_patch_keys
from kit.config.registry import find_preset
from kit.devices import choose_device, choose_dtype, dtype_name
from kit.errors import KitError
from kit.loading.tokenizer import CHATGLM3_STOPS
from kit.training.save_folder import ADAPTER_SETTINGS, fingerprint, settings_in
from kit.training.saved_patches import SavedPatches, read_patches

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class Request:
    source: Any
    dtype: Any = "auto"
    device: Any = "auto"
    quantize: str | Literal[False] | None = None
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
    def placement(self) -> dict[str, object]:
        """The options for accelerate, if any is given."""
        given = {
            "max_memory": self.max_memory and dict(self.max_memory),
            "offload_folder": self.offload_folder,
        }
        return (
            {"device_map": self.device_map or "auto", **given}
            if self.device_map or any(given.values())
            else {}
        )

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = open_checkpoint(self.source, self.revision, self.token)
        if find_preset(self.source) and not checkpoint.is_local:
            raise KitError(
                f"{self.source!r} is a preset, which has no weights. Give the model's Hub id or its folder."
            )
        return checkpoint

    @cached_property
    def opened(self) -> OpenedConfig:
        """The checkpoint's config, with the overrides and the repairs."""
        opened = open_config(self.checkpoint, family=self.family, overrides=self.overrides)
        opened.config.name_or_path = (
            self.checkpoint.name
        )  # by which transformers chooses some tokenizers
        self.repairs.extend(opened.repairs)
        repair_config(opened.config.get_text_config(), self.repairs)
        set_patch_keys(opened.config, {})  # they become patches, which can be undone
        return opened

    @cached_property
    def patches(self) -> SavedPatches:
        """The remapping and the ablations that the checkpoint was saved with."""
        if self.checkpoint.find(self.checkpoint.config_name) is None:
            return SavedPatches()
        saved: dict[str, Any] = self.checkpoint.config()
        values = saved | (saved.get("text_config") or {})
        return read_patches(values, self.opened.config.get_text_config(), self.opened.origin)

    @cached_property
    def empty(self) -> PreTrainedModel:
        """The whole model without its weights."""
        check_loadable(self.opened)
        return empty_model(self.opened.config, self.torch_dtype)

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
        if self.has_own_adapter and self._may_be_merged():
            name = self.checkpoint.name
            raise KitError(
                f"{name!r} has an adapter beside weights that may have it merged in, so it could "
                f"be applied twice. If it is merged, move {ADAPTER_CONFIG} out of the folder. "
                f"If it is not, use kit.load({name!r}, adapter={name!r})."
            )
        return self.checkpoint if self.has_own_adapter else None

    def _may_be_merged(self) -> bool:
        """False only if a folder's weights are known to be the base of the adapter beside them."""
        folder = Path(self.checkpoint.name)
        settings = settings_in(folder / ADAPTER_SETTINGS)
        if settings.get("beside"):
            return settings["beside"] != fingerprint(folder)
        base = str(read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"))
        names_this_folder = Path(base).resolve() == folder.resolve()
        predates_fingerprints = bool(settings) and "beside" not in settings
        weights = [folder / name for name in WEIGHT_NAMES if (folder / name).exists()]
        adapter_time = (folder / ADAPTER_CONFIG).stat().st_mtime
        weights_are_newer = any(path.stat().st_mtime > adapter_time for path in weights)
        return weights_are_newer or not (names_this_folder or predates_fingerprints)

    def generation_config(self) -> GenerationConfig:
        """From generation_config.json or, for a checkpoint from before that file, the options in config.json."""
        checkpoint, config, text = (
            self.checkpoint,
            self.opened.config,
            self.opened.config.get_text_config(),
        )
        settings = {key: getattr(text, key, None) for key in TOKEN_IDS}
        settings |= {
            key: getattr(config, key) for key in TOKEN_IDS if getattr(config, key, None) is not None
        }
        if path := checkpoint.find("generation_config.json", absent_if_offline=True):
            settings |= read_json(path)
        elif checkpoint.find(checkpoint.config_name):
            options = vars(GenerationConfig()).keys() - {"use_cache"}
            settings = {
                key: value for key, value in checkpoint.config().items() if key in options
            } | settings
        if (
            self.opened.translation.layout.startswith("chatglm3")
            and settings["eos_token_id"] == CHATGLM3_STOPS[0]
        ):
            settings["eos_token_id"] = list(
                CHATGLM3_STOPS
            )  # its own code adds the two roles that end a reply
        return repair_generation_config(settings, text.vocab_size, self.repairs)


def check_loadable(opened: OpenedConfig) -> None:
    reasons = list(opened.translation.unsupported)
    if opened.translation.layout in ("qwen", "internlm2"):
        reasons.insert(
            0, "transformers has no class for its checkpoints, and their own code is never run"
        )
    if reasons:
        raise KitError(
            f"This {opened.family} model cannot be loaded: {'; '.join(reasons)}. read_spec still works on it."
        )


def repair_config(config: PreTrainedConfig, repairs: list[str]) -> None:
    """Repair a model's text config in place."""
    if (pad := getattr(config, "pad_token_id", None)) is not None and pad not in range(
        config.vocab_size
    ):
        config.pad_token_id = None
        repairs.append(f"pad_token_id was {pad}, outside the vocabulary: removed")
    if getattr(config, "use_cache", None) is False:
        config.use_cache = True
        repairs.append("use_cache was off: switched on")
    if (shards := getattr(config, "pretraining_tp", None) or 1) > 1:
        config.pretraining_tp = 1
        repairs.append(f"pretraining_tp was {shards}: set to 1")


def repair_generation_config(
    saved: Mapping[str, object], vocab_size: int, repairs: list[str]
) -> GenerationConfig:
    """A generation config with all of `saved` that transformers would agree to save again.

    The decoding mode is set first, so a contradiction costs the option: greedy decoding stays greedy.
    """
    config = GenerationConfig()
    modes = ("do_sample", "num_beams", "return_dict_in_generate")
    for key, value in sorted(saved.items(), key=lambda item: item[0] not in modes):
        if value is None or key.startswith("_") or key == "transformers_version":
            continue
        if (key, value) == ("use_cache", False):
            value = True
            repairs.append("generation config: use_cache was off: switched on")
        setattr(config, key, value)
        if not _can_be_saved(config) or (key == "pad_token_id" and value not in range(vocab_size)):
            setattr(config, key, None)
            repairs.append(
                f"generation config: {key}={value!r} is invalid or has no effect: removed"
            )
    return config


def _can_be_saved(generation_config: GenerationConfig) -> bool:
    try:
        generation_config.validate(strict=True)
    except (ValueError, TypeError):
        return False
    return True
