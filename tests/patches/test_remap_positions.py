"""The reference is a stock model with one layer.

It runs once for each query, with the positions that give that query's distances.
"""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kit
from tests.tiny import (
    DEVICE,
    TRAINED,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    token_ids,
)

KINDS = {
    "rerope": {"window": 4},
    "leaky": {"window": 4, "factor": 3},
    "self_extend": {"window": 5, "group": 3},
    "sinks": {"window": 4, "sinks": 2},
}
FULL = {"layer_types": ["full_attention"]}
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 9}
ONE_LAYER = {
    "gpt_neox": {},  # rotates half of each head
    "glm": {},  # the same, in adjacent pairs
    "mistral": {"sliding_window": 9},
    "gemma2": FULL,
    "gemma3_text": SLIDING,
    "gpt_oss": FULL,
    "deepseek_v3": {},
    "llama4_text": {"no_rope_layers": [1], "attention_chunk_size": 9},
}


def distance(i, j, kind, window, factor=None, group=None, sinks=None, damping=0):
    d = i - j
    if d < window:
        return d if d >= 0 else None
    if kind == "sinks":
        return min(d, sinks + window - 1 - j) if j < sinks else None
    if kind == "self_extend":
        return i // group - j // group + window - window // group
    return window if kind == "rerope" else window + (d - window) / factor


def distances_from(i, kind, **options):
    """The distance of each key that query `i` sees."""
    distances = {j: distance(i, j, kind, **options) for j in range(i + 1)}
    return {j: d for j, d in distances.items() if d is not None}


def dense_logits(model, ids, kind, sees=lambda i, j: True, **options):
    length = ids.shape[1]
    window = options["window"]
    positions = torch.zeros(length, length)
    mask = torch.full((length, 1, 1, length), -1e9)
    for i in range(length):
        seen = {j: d for j, d in distances_from(i, kind, **options).items() if sees(i, j)}
        far = [j for j in seen if i - j >= window]
        for j, d in seen.items():
            excess = max(1, len(far) / (TRAINED - window)) if j in far else 1
            positions[i, j] = length - d
            mask[i, 0, 0, j] = -options.get("damping", 0) * math.log(excess)
    inputs = {
        "attention_mask": mask.expand(-1, -1, length, -1).to(DEVICE),
        "position_ids": positions.to(DEVICE),
    }
    return model(ids.expand(length, -1), use_cache=False, **inputs).logits.diagonal().T[None]


def one_layer(family="llama", **changes):
    return tiny_model(family, attention="eager", num_hidden_layers=1, **changes)


def test_the_reference_gives_the_worked_cases():
    sinks = [distance(9, j, "sinks", 4, sinks=2) for j in range(10)]
    assert sinks == [5, 4, None, None, None, None, 3, 2, 1, 0]
    self_extend = [distance(9, j, "self_extend", 4, group=2) for j in range(10)]
    assert self_extend == [6, 6, 5, 5, 4, 4, 3, 2, 1, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_gradients_are_those_of_dense_attention(kind, backend):
    model = one_layer()
    ids = token_ids(1, 23)
    options = KINDS[kind] | ({"damping": 0.7} if kind == "leaky" else {})
    weights = list(model.model.layers[0].self_attn.parameters())
    plain = logits(model, ids)
    expected = dense_logits(model, ids, kind, **options)
    with (
        kit.use_kernels(model, backend=backend) as kernels,
        kit.remap_positions(model, kind, **options),
    ):
        got = model(ids).logits
        gradients = [torch.autograd.grad(out.square().sum(), weights) for out in (got, expected)]
    assert kernels.launches["prefill" if backend == "triton" else "torch attention"] == 2
    assert_same_logits(got, expected)
    for ours, theirs in zip(*gradients, strict=True):
        assert_same_logits(ours, theirs)
    assert torch.equal(logits(model, ids), plain)
    assert not torch.allclose(got, plain, atol=1e-2)


@pytest.mark.parametrize("family", ONE_LAYER)
@torch.no_grad()
def test_each_familys_layout_and_window(family):
    model = one_layer(family, **ONE_LAYER[family])
    ids = token_ids(1, 21)
    windows = {"mistral": lambda i, j: i - j < 9, "llama4_text": lambda i, j: i // 9 == j // 9}
    sees = (windows | {"gemma3_text": windows["mistral"]}).get(family, lambda i, j: True)
    for kind, options in KINDS.items():
        expected = dense_logits(model, ids, kind, sees, **options)
        with kit.remap_positions(model, kind, **options):
            assert_same_logits(logits(model, ids), expected)


@torch.no_grad()
def test_huge_values_in_the_channels_that_do_not_rotate():
    model = one_layer("gpt_neox")
    ids = token_ids(1, 21)
    fused = model.gpt_neox.layers[0].attention.query_key_value
    fused.bias.view(4, 3, 16)[:, 0, -1] = 1e4
    fused.weight.view(4, 3, 16, -1)[:, 1, -1] = 0
    expected = dense_logits(model, ids, "rerope", window=4)
    kit.remap_positions(model, "rerope", window=4)
    assert_same_logits(logits(model, ids), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_of_several_bands(kind):
    model = one_layer()
    ids = token_ids(1, 1500)
    options = KINDS[kind] | {"window": 600}
    distances = distances_from(1499, kind, **options)
    seen = ids[:, list(distances)]
    positions = 1500.0 - torch.tensor([list(distances.values())], device=DEVICE)
    expected = logits(model, seen, position_ids=positions, attention_mask=torch.ones_like(seen))
    kit.remap_positions(model, kind, **options)
    assert_same_logits(logits(model, ids)[:, -1], expected[:, -1])


@settings(max_examples=15)
@given(
    st.sampled_from(list(KINDS)),
    st.integers(1, 14),
    st.integers(1, 5),
    st.integers(1, 30),
    st.sampled_from([0, 1]),
)
@torch.no_grad()
def test_any_window_and_length(kind, window, number, length, damping):
    model = one_layer()
    ids = token_ids(1, length)
    options = {"window": window} | {name: number for name in KINDS[kind] if name != "window"}
    options |= {"sinks": number - 1} if kind == "sinks" else {"damping": damping}
    expected = dense_logits(model, ids, kind, **options)
    kit.remap_positions(model, kind, **options)
    assert_same_logits(logits(model, ids), expected)


@pytest.mark.parametrize(
    "scaling", [{"kind": "yarn"}, {"kind": "longrope", "long_factor": [1, 1, 2, 2, 3, 3, 4, 4]}]
)
@torch.no_grad()
def test_it_follows_a_scaling_that_comes_before_or_after(scaling):
    model = one_layer()
    ids = token_ids(1, 23)
    with kit.scale_rope(model, factor=4, **scaling):
        expected = dense_logits(model, ids, "leaky", **KINDS["leaky"])
    kit.remap_positions(model, "leaky", **KINDS["leaky"])
    kit.scale_rope(model, factor=4, **scaling)
    assert_same_logits(logits(model, ids), expected)
    both = kit.loss_by_position(model, [ids[0], ids[0, :12]])
    torch.testing.assert_close(
        both[1, :11], kit.loss_by_position(model, ids[:, :12])[0], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("kind", KINDS)
def test_padding_and_packing_change_no_text(kind):
    model = tiny_model()
    kit.remap_positions(model, kind, **KINDS[kind] | ({} if kind == "sinks" else {"damping": 1}))
    for side in ("left", "right"):
        batch = padded_batch(26, (0, 7, 26), side)
        out = model(**batch).logits
        real = batch["attention_mask"][1].bool()
        assert_same_logits(out[1:2, real], logits(model, batch["input_ids"][1:2, real]))
        assert all(
            gradient.isfinite().all()
            for gradient in torch.autograd.grad(out.sum(), list(model.parameters()))
        )
    ids = token_ids(1, 31)
    positions = torch.cat([torch.arange(11), torch.arange(20)]).to(DEVICE)[None]
    assert_same_logits(
        logits(model, ids, position_ids=positions, use_cache=False)[:, 11:],
        logits(model, ids[:, 11:]),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("family", "cache"),
    [("llama", None), ("llama", "static"), ("mistral", None), ("qwen3_next", None)],
)
def test_cached_decoding_of_a_padded_batch_equals_each_whole_pass(kind, family, cache):
    model = tiny_model(family)
    batch = padded_batch(8, (0, 5))
    kit.remap_positions(model, kind, **KINDS[kind])
    options = {
        "cache_implementation": cache,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 0,
    }
    out = model.generate(**batch, max_new_tokens=8, **options)
    for row, pads in enumerate((0, 5)):
        assert_same_logits(
            torch.stack(out.logits)[:, row],
            logits(model, out.sequences[row, None, pads:-1])[0, -8:],
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_trace_shows_the_weights_that_were_used(kind):
    model = one_layer()
    ids = token_ids(1, 20)
    distances = {j: distance(19, j, kind, **KINDS[kind]) for j in range(20)}
    keys = [j for j, d in distances.items() if d is not None]
    inputs = {"position_ids": torch.tensor([[20.0 - distances[j] for j in keys]], device=DEVICE)}
    expected = model(
        ids[:, keys], attention_mask=torch.ones_like(ids[:, keys]), output_attentions=True, **inputs
    )
    kit.remap_positions(model, kind, **KINDS[kind])
    weights = kit.trace(model, ids).weights(0, 2)[-1]
    torch.testing.assert_close(weights[keys].cpu(), expected.attentions[0][0, 2, -1].cpu())


def test_it_composes_with_other_patches_and_survives_copying():
    model = one_layer()
    ids = token_ids(1, 20)
    expected = dense_logits(
        model, ids, "self_extend", lambda i, j: j != 3 or i == 3, **KINDS["self_extend"]
    )
    kit.edit_attention(model, mask_mod=hide_key_3)
    patch = kit.remap_positions(model, "self_extend", **KINDS["self_extend"])
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    patch.undo()
    for twin in twins:
        assert_same_logits(logits(twin, ids), expected)


def hide_key_3(batch, head, q_idx, kv_idx):
    return (kv_idx != 3) | (q_idx == 3)


def test_the_probes_take_it():
    model = tiny_model()
    ids = token_ids(1, 40)
    methods = [("rerope", 4), "self_extend", {"kind": "sinks", "sinks": 1}]
    result = kit.compare_methods(model, ids, methods)
    assert list(result.table.index)[1:-1] == ["rerope, window 4", "self_extend", "sinks, sinks 1"]
    patch = kit.remap_positions(model, "rerope", window=4)
    with pytest.raises(kit.KitError, match="pass it as one of the methods"):
        kit.compare_methods(model, ids, methods)
    assert patch.active
    assert torch.equal(result.losses["rerope, window 4"], kit.loss_by_position(model, ids).cpu())
    assert torch.equal(result.losses["unscaled"], kit.loss_by_position(tiny_model(), ids).cpu())


@pytest.mark.parametrize(
    ("family", "kind", "options", "named"),
    [
        ("llama", "yarn", {}, "'rerope'"),
        ("llama", "rerope", {"group": 2}, "no group="),
        ("llama", "sinks", {"damping": 1}, "no damping="),
        ("llama", "rerope", {"window": 0}, "window"),
        ("llama", "leaky", {"factor": 0.5}, "factor"),
        ("llama", "rerope", {"window": TRAINED, "damping": 1}, "no room"),
        ("mistral", "rerope", {"window": 6}, "nothing to remap"),
        ("gpt2", "rerope", {}, "no rotary embedding"),
    ],
)
def test_bad_requests_are_named(family, kind, options, named):
    with pytest.raises(kit.KitError, match=named):
        kit.remap_positions(tiny_model(family), kind, **options)


def test_inputs_that_it_cannot_follow_are_named():
    model = tiny_model()
    ids = token_ids(1, 10)
    kit.remap_positions(model, "rerope", window=4)
    ones = torch.ones_like(ids)
    with pytest.raises(kit.KitError, match="holes"):
        model(ids, attention_mask=ones.index_fill(1, ids.new_tensor(4), 0))
    with pytest.raises(kit.KitError, match="position_ids"):
        model(ids, attention_mask=ones, position_ids=2 * ones.cumsum(dim=1))
