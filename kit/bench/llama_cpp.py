"""llama.cpp as a baseline for generation speed, through its own `llama-bench` program."""

import json
import subprocess
from pathlib import Path
from typing import Any

import torch

from kit.errors import KitError

PROGRAM = "llama-bench"


def write_gguf(model: Any, path: Path) -> None:
    """Write a Llama's weights in Q8_0. The file has no tokenizer and another RoPE pairing, so it is for timing only."""
    import gguf  # no other benchmark needs it

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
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
        writer.add_tensor(str(names.get_name(name, try_suffixes=[".weight"])), packed, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_seconds(path: Path, prompt_tokens: int, new_tokens: int) -> float:
    """The time to read a prompt and decode, on as many threads as PyTorch uses, with the faster of its two attentions.

    The first new token comes from the prompt's pass. Loading and warming up are not counted.
    """
    options = f"-p 0 -n 0 -pg {prompt_tokens},{new_tokens - 1} -t {torch.get_num_threads()} -fa 0,1 -ngl 0 -r 1 -o json"
    run = subprocess.run([PROGRAM, "-m", path, *options.split()], capture_output=True, text=True)
    if run.returncode:
        raise KitError(f"{PROGRAM} failed. Take it off the PATH to run without it. It said: {run.stderr[-500:]}")
    return min(result["avg_ns"] for result in json.loads(run.stdout)) / 1e9
