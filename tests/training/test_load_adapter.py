"""Adapters that other tools wrote."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import kit
from tests.foreign import write_chatglm
from tests.tiny import DEVICE, VOCAB, assert_same_logits, logits, tiny_model, tiny_tokenizer
from tests.training.helpers import loaded_logits, pretend_training

RANK = 4
ALPHA = 8
pytestmark = pytest.mark.filterwarnings(
    "ignore:Setting `save_embedding_layers`", "ignore:Model has `tie_word"
)


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


def stock_lora(model, **options):
    options.setdefault("target_modules", ["q_proj"])
    config = peft.LoraConfig(task_type="CAUSAL_LM", **options)
    return pretend_training(peft.get_peft_model(model, config))


def assert_opens_and_saves_again(base, adapter, expected, ids=None):
    loaded = kit.load_model(base, adapter=adapter)
    assert_same_logits(logits(loaded, ids), expected)
    kit.save(loaded, adapter)
    assert_same_logits(loaded_logits(base, ids, adapter=adapter), expected)


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, {"target_modules": ["embed_tokens", "lm_head"]}),
        (False, {"trainable_token_indices": [262, 263]}),
        (True, {}),
    ],
    ids=str,
)
def test_added_tokens(base, adapter, tied, options):
    tokenizer = tiny_tokenizer()
    kit.save(tiny_model(tie_word_embeddings=tied), base, tokenizer=tokenizer)
    model = AutoModelForCausalLM.from_pretrained(base).to(DEVICE)
    tokenizer.add_tokens([f"<{number}>" for number in range(6)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    theirs = stock_lora(model, **options)
    theirs.save_pretrained(adapter)
    tokenizer.save_pretrained(adapter)

    ids = torch.tensor([tokenizer("a<5>b<4>").input_ids], device=DEVICE)
    quantized, its_tokenizer = kit.load(base, adapter=adapter, quantize="int8")
    assert len(its_tokenizer) == logits(quantized, ids).shape[-1] == 264
    assert_opens_and_saves_again(base, adapter, logits(theirs, ids), ids)


@pytest.mark.parametrize("added", [0, 1])
def test_longloras_embedding_and_norms_are_applied(base, adapter, added):
    model = tiny_model()
    model.save_pretrained(base)
    model.resize_token_embeddings(VOCAB + added, mean_resizing=False)
    head = model.lm_head.weight.data
    head[VOCAB:] = head[:VOCAB].mean(dim=0)  # as LongLoRA adds its padding token
    theirs = stock_lora(model)
    trained = {}
    for name, weight in theirs.named_parameters():
        if "embed" in name or "norm" in name:
            trained[name] = weight.requires_grad_().data
    pretend_training(theirs).save_pretrained(adapter, save_embedding_layers=False)
    torch.save(trained, adapter / "trainable_params.bin")
    assert_opens_and_saves_again(base, adapter, logits(theirs))


def test_a_weight_of_longloras_that_the_model_lacks_is_named(folder):
    adapter = folder / "adapter"
    stock_lora(tiny_model()).save_pretrained(adapter)
    stray = {"base_model.model.model.nowhere.weight": torch.ones(1)}
    torch.save(stray, adapter / "trainable_params.bin")
    with pytest.raises(kit.KitError, match="nowhere"):
        kit.load_model(folder, adapter=adapter)


def write_lora(folder, weights, modules, alphas):
    """A random LoRA on `modules`. Returns `weights` with it added in."""
    tensors = {}
    merged = dict(weights)
    for name, weight in weights.items():
        owner = name.removesuffix(".weight")
        module = owner.rpartition(".")[2]
        if module not in modules:
            continue
        rows, columns = weight.shape
        a = torch.randn(RANK, columns) * 0.1
        b = torch.randn(rows, RANK) * 0.1
        tensors[f"base_model.model.{owner}.lora_A.weight"] = a
        tensors[f"base_model.model.{owner}.lora_B.weight"] = b
        merged[name] = weight + alphas.get(module, ALPHA) / RANK * b @ a
    sizes = {"r": RANK, "lora_alpha": ALPHA, "alpha_pattern": alphas}
    peft.LoraConfig(task_type="CAUSAL_LM", target_modules=modules, **sizes).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return merged


def assert_equals_the_merged_checkpoint(base, adapter, modules, **alphas):
    merged = write_lora(adapter, load_file(base / "model.safetensors"), modules, alphas)
    whole = base.with_name("merged")
    whole.mkdir()
    save_file(merged, whole / "model.safetensors", metadata={"format": "pt"})
    shutil.copy(base / "config.json", whole)
    expected = loaded_logits(whole)
    assert (loaded_logits(base) - expected).abs().max() > 0.1
    assert_opens_and_saves_again(base, adapter, expected)


@pytest.mark.parametrize("multi_query", [True, False])
def test_chatglms_own_module_names(base, adapter, multi_query):
    write_chatglm(base, multi_query_attention=multi_query)
    modules = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h", "output_layer"]
    assert_equals_the_merged_checkpoint(base, adapter, modules, query_key_value=16)


@pytest.mark.parametrize(
    ("family", "modules"),
    [("gpt_neox", ["embed_out", "query_key_value"]), ("mixtral", ["q_proj", "w1", "w2", "w3"])],
)
def test_module_names_of_older_transformers(base, adapter, family, modules):
    tiny_model(family).save_pretrained(base)  # which writes the older names
    assert_equals_the_merged_checkpoint(base, adapter, modules)


DORA = {"target_modules": "all-linear", "use_dora": True, "bias": "all"}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", **DORA),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_methods(base, adapter, config):
    model = tiny_model(attention_bias=True)
    model.save_pretrained(base)
    theirs = pretend_training(peft.get_peft_model(model, config))
    theirs.save_pretrained(adapter)
    assert_opens_and_saves_again(base, adapter, logits(theirs))
