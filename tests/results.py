"""One result of each kind, made through the public functions."""

import torch

import kit
from kit import kernels, workbench
from tests.tiny import tiny_model, tiny_tokenizer, token_ids


def every_result(folder):
    """By the first name that the reference gives for each."""
    model, tokenizer, ids = (
        tiny_model(max_position_embeddings=200),
        tiny_tokenizer(),
        token_ids(2, 210),
    )
    kit.save(model, folder)
    trace, generation = (
        kit.trace(model, ids[:, :9]),
        kit.generate(model, tokenizer, "a", max_new_tokens=2),
    )
    (lab := kit.rope_lab(model, ids)).measure()
    with kit.load_split(folder, ranks=1) as split:
        yield "load_split", split
    yield from {
        "read_spec": (spec := kit.read_spec(model)),
        "spec.rope": spec.rope,
        "estimate_memory": kit.estimate_memory(spec),
        "load_report": kit.load_report(kit.load_model(folder)),
        "generate": generation,
        "generation.choices()": generation.choices(),
        "ablate_heads": kit.ablate_heads(tiny_model(), [(0, 0)]),
        "edit_attention": kit.edit_attention(tiny_model(), mask_mod=lambda b, h, q, k: k > 0),
        "attribute": kit.attribute(model, ids[:1, :9]),
        "use_kernels": kit.use_kernels(tiny_model()),
        "scale_rope": kit.scale_rope(tiny_model(), "yarn", factor=2),
        "shift_attention": kit.shift_attention(tiny_model()),
        "supports": kit.supports(model),
        "trace": trace,
        "trace.pair_scores": trace.pair_scores(0, 0, 2, 1),
        "trace.view": trace.view(),
        "view.explore": trace.view().explore(),
        "compare_methods": kit.compare_methods(model, ids, ["yarn"]),
        "fit_rope": kit.fit_rope(model, ids, length=210, steps=1),
        "explain_rope": kit.explain_rope(spec, ["yarn"]),
        "rope_lab": lab,
        "passkey": kit.passkey(model, tokenizer, lengths=200, depths=0, trials=1),
        "retrieval_heads": kit.retrieval_heads(model, tokenizer, length=200, trials=1),
        "quantize": kit.quantize(tiny_model(), "int8"),
        "compare_quantization": kit.compare_quantization(
            model, tokenizer, ids[:, :12], "int8", new_tokens=2
        ),
        "find_outliers": kit.find_outliers(model, ids),
        "prepare_for_training": kit.prepare_for_training(tiny_model()),
        "add_value_head": kit.add_value_head(model),
        "plan_blocks": kit.plan_blocks(folder, 0),
        "load_blocks": kit.load_blocks(folder, 0),
        "check_attention": workbench.check_rope(kernels.reference.rope),
        "compile_report": workbench.compile_report(
            kernels.rope, torch.ones(1, 1, 8, 16), *torch.ones(2, 1, 8, 8), targets="sm_80"
        ),
        "trial": workbench.trial(model, ids),
    }.items()


def columns_of(result, table):
    """`table` is an attribute, a call such as "head_scores()", or "" for a result that is a DataFrame itself."""
    return list(eval(f"result.{table}".rstrip(".")))
