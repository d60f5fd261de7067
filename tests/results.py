"""One result of each kind, made through the public functions."""

import torch

import kit
from kit import kernels, workbench
from tests.tiny import tiny_model, tiny_tokenizer, token_ids


def every_result(folder):
    """By the first name that the reference gives for each."""
    model = tiny_model(max_position_embeddings=200)
    tokenizer = tiny_tokenizer()
    ids = token_ids(2, 210)
    kit.save(model, folder)
    return {
        **of_loading(model, folder),
        **of_patches(model),
        **of_tracing(model, tokenizer, ids[:, :9]),
        **of_measuring(model, tokenizer, ids),
        **of_quantization(model, tokenizer, ids[:, :12]),
        **of_the_workbench(model, ids[:, :12]),
        "prepare_for_training": kit.prepare_for_training(tiny_model()),
        "add_value_head": kit.add_value_head(tiny_model()),
    }


def of_loading(model, folder):
    spec = kit.read_spec(model)
    split = kit.load_split(folder, ranks=1)
    split.close()
    return {
        "read_spec": spec,
        "spec.rope": spec.rope,
        "estimate_memory": kit.estimate_memory(spec),
        "load_report": kit.load_report(kit.load_model(folder)),
        "plan_blocks": kit.plan_blocks(folder, 0),
        "load_blocks": kit.load_blocks(folder, 0),
        "load_split": split,
    }


def of_patches(model):
    return {
        "ablate_heads": kit.ablate_heads(tiny_model(), [(0, 0)]),
        "edit_attention": kit.edit_attention(tiny_model(), mask_mod=lambda b, h, q, k: k > 0),
        "use_kernels": kit.use_kernels(tiny_model()),
        "scale_rope": kit.scale_rope(tiny_model(), "yarn", factor=2),
        "shift_attention": kit.shift_attention(tiny_model()),
        "supports": kit.supports(model),
    }


def of_tracing(model, tokenizer, ids):
    trace = kit.trace(model, ids)
    return {
        "trace": trace,
        "trace.pair_scores": trace.pair_scores(0, 0, 2, 1),
        "trace.view": trace.view(),
        "view.explore": trace.view().explore(),
        "attribute": kit.attribute(model, ids[:1]),
        "retrieval_heads": kit.retrieval_heads(model, tokenizer, length=200, trials=1),
    }


def of_measuring(model, tokenizer, ids):
    generation = kit.generate(model, tokenizer, "a", max_new_tokens=2)
    lab = kit.rope_lab(model, ids)
    lab.measure()
    questions = [{"prompt": "a", "answer": "b"}]
    return {
        "generate": generation,
        "generation.choices()": generation.choices(),
        "compare_methods": kit.compare_methods(model, ids, ["yarn"]),
        "compare_answers": kit.compare_answers(model, tokenizer, questions, max_new_tokens=2),
        "passkey": kit.passkey(model, tokenizer, lengths=200, depths=0, trials=1),
        "fit_rope": kit.fit_rope(model, ids, length=ids.shape[1], steps=1),
        "explain_rope": kit.explain_rope(model, ["yarn"]),
        "rope_lab": lab,
    }


def of_quantization(model, tokenizer, ids):
    comparison = kit.compare_quantization(model, tokenizer, ids, "int8", new_tokens=2)
    return {
        "quantize": kit.quantize(tiny_model(), "int8"),
        "compare_quantization": comparison,
        "find_outliers": kit.find_outliers(model, ids),
    }


def of_the_workbench(model, ids):
    x = torch.ones(1, 1, 8, 16)
    cos, sin = torch.ones(2, 1, 8, 8)
    return {
        "check_attention": workbench.check_rope(kernels.reference.rope),
        "compile_report": workbench.compile_report(kernels.rope, x, cos, sin, targets="sm_80"),
        "trial": workbench.trial(model, ids),
    }


def columns_of(result, table):
    """`table` is an attribute, a call such as "head_scores()", or "" for the result itself."""
    if not table:
        return list(result)
    member = getattr(result, table.removesuffix("()"))
    return list(member() if table.endswith("()") else member)
