"""Timing llama.cpp on a model's own weights, as a baseline for generation."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

import torch
from transformers import PreTrainedModel

from kit.errors import KitError

PROGRAM = "llama-bench"


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None and importlib.util.find_spec("gguf") is not None


def write_gguf(model: PreTrainedModel, path: Path) -> None:
    """Write a Llama's weights in Q8_0.

    The file has no tokenizer and another RoPE pairing, so it is for timing only.
    """
    import gguf  # an optional dependency

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        packed = gguf.quantize(weight.detach().cpu().numpy(), kind)
        their_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(str(their_name), packed, raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds_to_generate(path: Path, prompt_tokens: int, new_tokens: int) -> float:
    """The time to read a prompt and decode, with the faster of llama.cpp's two attention kernels.

    It runs on as many threads as PyTorch uses. Loading and warming up are not counted.
    """
    decoded = new_tokens - 1  # the first new token comes from the prompt's pass
    only_this_test = f"-p 0 -n 0 -pg {prompt_tokens},{decoded} -r 1"
    on_the_cpu = f"-t {torch.get_num_threads()} -ngl 0"
    flags = f"{only_this_test} {on_the_cpu} -fa 0,1 -o json".split()
    run = subprocess.run([PROGRAM, "-m", path, *flags], capture_output=True, text=True)
    if run.returncode:
        raise KitError(
            f"{PROGRAM} failed. Take it off the PATH to run without it. "
            f"It said: {run.stderr[-500:]}"
        )
    return min(result["avg_ns"] for result in json.loads(run.stdout)) / 1e9
