"""The reference is a stock model in float64, with dense attention that makes its own angles."""

import copy
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AttentionInterface, DynamicCache, StaticCache

import kit
from kit.model.parts import cache_keyword
from tests.foreign import write_chatglm
from tests.tiny import (
    DEVICE,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)

HEADS = torch.arange(4, device=DEVICE).view(1, -1, 1, 1)
# The two channels of each pair.
CHANNELS = {
    "llama": (slice(0, 8), slice(8, 16)),
    "gpt_neox": (slice(0, 4), slice(4, 8)),
    "glm": (slice(0, 8, 2), slice(1, 8, 2)),
}


def by_everything(q_pos, k_pos, at):
    factor = 1.1 + at.layer + at.head / 4 + at.pair / 8
    return q_pos / factor + 0.3 * at.kv_head, (k_pos + 1).sqrt() * 2 / factor


def by_kv_head(q_pos, k_pos, at):
    return q_pos / (2 + at.kv_head), k_pos / (2 + at.kv_head)


def dense_weights(module, q, k, scaling, scheme):
    """[B, H, Tq, Tk] from unrotated q and k. The queries are the last of the tokens."""
    group = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(group, dim=1)
    first, second = CHANNELS[module.config.model_type]
    count = q[..., first].shape[-1]
    pairs = torch.arange(count, device=DEVICE).view(1, 1, 1, -1)
    frequencies = 1e4 ** (-pairs.double() / count) / scheme.slowed_by

    def scores_at(q_pos, k_pos):
        rotated = []
        for x, positions in ((q, q_pos), (k, k_pos)):
            turned = torch.complex(x[..., first], x[..., second])
            turned = turned * torch.exp(1j * positions * frequencies)
            x = x.clone()
            x[..., first], x[..., second] = turned.real, turned.imag
            rotated.append(x)
        return rotated[0] @ rotated[1].mT * scaling

    k_pos = torch.arange(k.shape[2], device=DEVICE).double().view(1, 1, -1, 1)
    q_pos = k_pos[:, :, -q.shape[2] :]
    at = SimpleNamespace(layer=module.layer_idx, head=HEADS, kv_head=HEADS // group, pair=pairs)
    window = scheme.window[at.layer] if isinstance(scheme.window, list) else scheme.window
    distances = q_pos - k_pos.mT
    far = scores_at(*scheme.function(q_pos, k_pos, at))
    scores = torch.where(distances < window, scores_at(q_pos, k_pos), far)
    return scores.masked_fill(distances < 0, -torch.inf).softmax(dim=-1)


def dense_attention(module, q, k, v, mask, scaling, **_):
    scheme = module.config.scheme
    weights = dense_weights(module, q[:, :, -scheme.queries :], k, scaling, scheme)
    scheme.weights.append(weights)
    out = torch.zeros_like(q)
    out[:, :, -scheme.queries :] = weights @ v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    return out.transpose(1, 2), None


def no_attention(module, q, k, v, mask, **_):
    return q.transpose(1, 2), None


AttentionInterface.register("dense_for_positions", dense_attention)
AttentionInterface.register("only_fills_the_cache", no_attention)


def dense(model, ids, function, window=0, slowed_by=1, queries=0):
    """The logits and each layer's weights for an unpatched `model`, at its last `queries`."""
    exact = copy.deepcopy(model).double()
    exact.set_attn_implementation("dense_for_positions")
    scheme = exact.config.scheme = SimpleNamespace(
        function=function, window=window, slowed_by=slowed_by, queries=queries, weights=[]
    )
    unrotated = {"position_ids": torch.zeros_like(ids), "attention_mask": torch.ones_like(ids)}
    out = exact(ids, use_cache=False, logits_to_keep=queries, **unrotated)
    return out.logits, scheme.weights


@pytest.mark.parametrize("family", CHANNELS)
@pytest.mark.parametrize("window", [0, 5, [0, 7]])
def test_logits_and_weights_are_those_of_dense_attention(family, window):
    model, ids = tiny_model(family), token_ids(2, 21)
    plain = logits(model, ids)
    expected, weights = dense(model, ids, by_everything, window)
    with kit.remap_positions(model, by_everything, window):
        assert_same_logits(logits(model, ids), expected)
        traced = kit.trace(model, ids).weights(1, 3, batch=1)
    torch.testing.assert_close(traced, weights[1][1, 3].float().cpu(), atol=1e-4, rtol=0)
    assert torch.equal(logits(model, ids), plain)


@pytest.mark.parametrize("window", [0, 5])
def test_gradients_reach_each_heads_factor_even_while_they_agree(window, backend):
    model, ids = tiny_model(num_hidden_layers=1).requires_grad_(False), token_ids(1, 19)
    factors = torch.ones(4, device=DEVICE, requires_grad=True)

    def learned(q_pos, k_pos, at):
        return q_pos / factors[at.head], k_pos / factors[at.head]

    expected, _ = dense(model, ids, learned, window)
    kit.remap_positions(model, position_mod=learned, window=window)
    with kit.use_kernels(model, backend=backend) as kernels:
        got = model(ids).logits
        ours, theirs = (torch.autograd.grad(x.square().sum(), factors)[0] for x in (got, expected))
    launches = kernels.launches["prefill" if backend == "triton" else "torch attention"]
    assert launches == (2 if window else 1)
    assert_same_logits(got, expected)
    assert_same_logits(ours, theirs)


@settings(max_examples=12)
@given(st.integers(0, 12), st.integers(1, 20), st.tuples(*[st.booleans()] * 4))
def test_a_result_of_any_shape_that_broadcasts(window, length, differs):
    model, ids = tiny_model(num_hidden_layers=1), token_ids(2, length)
    by_row, by_head, by_token, by_pair = differs

    def rule(q_pos, k_pos, at):
        rows = torch.arange(2, device=DEVICE).view(-1, 1, 1, 1) if by_row else 0
        shift = rows + (at.head if by_head else 0) + (at.pair[0, 0, 0] if by_pair else 0)
        return q_pos / 3, shift + (k_pos / 2 if by_token else 1)

    expected, _ = dense(model, ids, rule, window)
    kit.remap_positions(model, rule, window)
    assert_same_logits(logits(model, ids), expected)


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
@torch.no_grad()
def test_angles_are_exact_at_128_000_tokens(dtype, allowed):
    one_head = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny_model(num_hidden_layers=1, intermediate_size=8, initializer_range=0.4, **one_head)
    model.to(dtype)
    ids = token_ids(1, 128_000)

    def squeezed(q_pos, k_pos, at):
        return q_pos / 977.3, k_pos / 977.3

    expected, _ = dense(model, ids, squeezed, queries=1)
    cache = {cache_keyword(model): DynamicCache()}
    model.set_attn_implementation("only_fills_the_cache")
    with kit.scale_rope(model, "default"):  # any patch takes back the rounding of `model.to`
        model.model(ids[:, :-1], **cache)
    kit.remap_positions(model, squeezed)
    got = logits(model, ids[:, -1:], **cache)
    assert (got - expected).abs().max() <= allowed * expected.abs().max()


def test_it_stacks_with_a_scaling_and_with_edits_that_know_the_kv_heads(backend):
    model, ids = tiny_model(), token_ids(1, 20)
    silenced = copy.deepcopy(model)
    for layer in silenced.model.layers:
        layer.self_attn.v_proj.weight.data[16:] = 0
    expected, _ = dense(silenced, ids, by_everything, 4, slowed_by=3)
    kit.remap_positions(model, by_everything, 4)
    kit.scale_rope(model, "linear", factor=3)
    kit.edit_attention(
        model,
        score_mod=lambda score, b, h, q_idx, kv_idx: score + q_idx,
        output_mod=lambda out, at: out * (at.kv_head == 0),
    )
    with kit.use_kernels(model, backend=backend) as kernels:
        assert_same_logits(logits(model, ids), expected)
    assert kernels.launches["prefill"] == (4 if backend == "triton" else 0)


@pytest.mark.parametrize("window", [0, 3])
@pytest.mark.parametrize("family", ["llama", "llama4_text"])
def test_padding_and_packing_change_no_text(window, family):
    options = {"attention_chunk_size": 8, "no_rope_layers": [1, 1]} if family != "llama" else {}
    model = tiny_model(family, **options)
    kit.remap_positions(model, by_everything, window)
    for side in ("left", "right"):
        batch = padded_batch(20, (0, 7), side)
        real = batch["attention_mask"][1].bool()
        alone = logits(model, batch["input_ids"][1:, real])
        assert_same_logits(logits(model, batch)[1:, real], alone)
    ids = token_ids(1, 21)
    positions = torch.cat([torch.arange(8), torch.arange(13)]).to(DEVICE)[None]
    packed = logits(model, ids, position_ids=positions, use_cache=False)
    assert_same_logits(packed[:, 8:], logits(model, ids[:, 8:]))


@pytest.mark.parametrize("window", [0, 3])
@pytest.mark.parametrize(
    ("family", "cache"), [("llama", None), ("llama", "static"), ("mistral", None)]
)
def test_cached_decoding_equals_each_whole_pass(window, family, cache):
    model = tiny_model(family)
    table = torch.rand(13, device=DEVICE).cumsum(dim=0)  # as long as the text, and no longer

    def looked_up(q_pos, k_pos, at):
        return by_everything(table[q_pos.long()], table[k_pos.long()], at)

    kit.remap_positions(model, looked_up, window)
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    batch = padded_batch(8, (0, 5))
    out = model.generate(**batch, max_new_tokens=6, cache_implementation=cache, **options)
    for row, pads in enumerate((0, 5)):
        whole = logits(model, out.sequences[row, None, pads:-1])
        assert_same_logits(torch.stack(out.logits)[:, row], whole[0, -6:])


@pytest.mark.parametrize("rule", ["self_extend", by_everything])
@torch.no_grad()
def test_a_decoding_step_compiles_into_one_graph(rule):
    model, ids = tiny_model(num_hidden_layers=1), token_ids(1, 12)
    kit.remap_positions(model, rule, 3)
    cache = {cache_keyword(model): StaticCache(model.config, max_cache_len=16)}
    model(ids[:, :-1], **cache)
    torch.compiler.reset()
    step = torch.compile(model, fullgraph=True, backend="eager")
    assert_same_logits(step(ids[:, -1:], **cache).logits, logits(model, ids)[:, -1:])


def test_keys_are_copied_only_where_a_groups_heads_differ(tmp_path):
    model, ids = tiny_model(), token_ids(1, 12)

    def in_the_last_layer(q_pos, k_pos, at):
        return (by_everything if at.layer else by_kv_head)(q_pos, k_pos, at)

    expected, _ = dense(model, ids, in_the_last_layer, 3)
    kit.remap_positions(model, in_the_last_layer, 3)
    assert_same_logits(logits(model, ids), expected)
    kit.trace(model, ids, values=True).save(tmp_path / "trace")
    trace = kit.load_trace(tmp_path / "trace")
    assert [call.k.shape[1] for call in trace._layers.values()] == [2, 4]
    assert trace.head_scores()["kv_head"].tolist() == [0, 0, 1, 1] * 2


@pytest.mark.parametrize("family", CHANNELS)
@pytest.mark.parametrize(
    "options",
    [
        {"kind": by_everything},
        {"kind": by_kv_head, "window": 4},
        {"kind": "leaky", "window": 12, "factor": 2, "damping": 1},
    ],
)
def test_pair_scores_follow_it_also_from_a_file(family, options, tmp_path):
    model, ids = tiny_model(family), token_ids(1, 20)
    _, still = dense(model, ids, lambda q_pos, k_pos, at: (0 * q_pos, 0 * k_pos))
    kit.remap_positions(model, **options)
    kit.trace(model, ids).save(tmp_path / "trace")
    trace = kit.load_trace(tmp_path / "trace")
    sums = [trace.pair_scores(0, 3, 19, key).table.sum() for key in range(20)]
    for column, expected in (("score", trace.weights(0, 3, 19)), ("content", still[0][0, 3, 19])):
        weights = torch.tensor([row[column] for row in sums]).softmax(dim=0)
        torch.testing.assert_close(weights, expected.double().cpu(), atol=1e-4, rtol=0)


def test_a_rule_that_moves_nothing_changes_no_bit():
    model, ids = tiny_model(), token_ids(1, 12)
    with kit.use_kernels(model, backend="torch"):
        plain = logits(model, ids)
        kit.remap_positions(model, lambda q_pos, k_pos, at: (q_pos * 1, k_pos), 3)
        assert torch.equal(logits(model, ids), plain)


def test_a_function_may_work_in_place_and_survives_copying():
    model, ids = tiny_model(), token_ids(1, 12)
    expected, _ = dense(model, ids, lambda q_pos, k_pos, at: (q_pos / 2, k_pos / 2))
    with kit.remap_positions(model, halve_in_place):
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for twin in twins:
        assert_same_logits(logits(twin, ids), expected)


def test_a_function_may_change_its_indices_in_place_and_return_numpy():
    model, ids = tiny_model(), token_ids(1, 12)

    def in_place(q_pos, k_pos, at):
        return q_pos.max() * 0 + q_pos / at.head.add_(1), np.arange(8)

    def plain(q_pos, k_pos, at):
        return q_pos / (at.head + 1), at.pair + 0 * k_pos

    with kit.remap_positions(model, "rerope", 4):
        rerope = logits(model, ids)
    with kit.remap_positions(model, lambda q_pos, k_pos, at: (np.int64(4), np.float32(0)), 4):
        assert_same_logits(logits(model, ids), rerope)
    expected, _ = dense(model, ids, plain)
    kit.remap_positions(model, in_place)
    assert_same_logits(logits(model, ids), expected)


def halve_in_place(q_pos, k_pos, at):
    return q_pos.div_(2), k_pos.div_(2)


@pytest.mark.parametrize("window", [0, 3])
def test_a_tuned_prefix_follows_copied_keys(tmp_path, window):
    forward = write_chatglm(tmp_path, pre_seq_len=3)
    model, ids = kit.load_model(tmp_path, dtype="float32"), token_ids(1, 12)
    kit.remap_positions(model, lambda q_pos, k_pos, at: (q_pos, k_pos + 1e-9 * at.head), window)
    assert_same_logits(logits(model, ids)[0].cpu(), forward(ids[0])[0])


def test_comparisons_and_attribution_follow_it():
    model, ids = tiny_model(), token_ids(1, 30)
    methods = [by_kv_head, (by_everything, 4), {"position_mod": by_everything, "window": 6}]
    result = kit.compare_methods(model, ids, methods)
    labels = ["unscaled", "by_kv_head", "by_everything, window 4", "by_everything, window 6"]
    assert list(result.table.index)[:-1] == labels
    kit.remap_positions(model, by_everything, 4)
    assert torch.equal(result.losses[labels[2]], kit.loss_by_position(model, ids).cpu())

    gains = torch.ones(1, 4, 1, 1, device=DEVICE, requires_grad=True)
    heads = kit.attribute(model, ids).heads().query("layer == 0").sort_values("head")
    kit.edit_attention(model, output_mod=lambda out, at: out * gains, layers=0)
    model(ids).logits[0, -2].log_softmax(dim=0)[ids[0, -1]].backward()
    assert heads["effect"].tolist() == pytest.approx(gains.grad.flatten().tolist(), abs=1e-4)


def test_checkpointed_training_learns_it_and_refuses_a_rule_that_has_changed():
    model, ids = tiny_model().train(), token_ids(1, 12)
    factors = torch.full((4,), 2.0, device=DEVICE, requires_grad=True)
    kit.remap_positions(model, lambda q, k, at: (q / factors[at.head], k / factors[at.head]))

    def loss():
        return model(ids, labels=ids, use_cache=False).loss

    (expected,) = torch.autograd.grad(loss(), factors)
    kit.prepare_for_training(model)
    loss().backward()
    torch.testing.assert_close(factors.grad, expected)
    earlier = loss()
    factors = factors * 2
    with pytest.raises(kit.KitError, match="no longer returns"):
        earlier.backward()


def test_a_save_leaves_it_out_and_generation_trusts_its_length(tmp_path):
    model = tiny_model()
    kit.remap_positions(model, by_kv_head, length=24)
    with pytest.warns(kit.KitWarning, match="'remap_positions' is made of your own"):
        kit.save(model, tmp_path)
    assert kit.active_patches(kit.load_model(tmp_path)) == []
    kit.generate(model, tiny_tokenizer(), "x" * 22, max_new_tokens=2)
    with pytest.warns(kit.KitWarning, match="past the 24"):
        kit.generate(model, tiny_tokenizer(), "x" * 23, max_new_tokens=2)


READING_AHEAD = {
    "the largest position": lambda q, k, at: (q / k.max().clamp(min=1), k / k.max().clamp(min=1)),
    "the number of keys": lambda q, k, at: (q, k / max(1, k.shape[2] / 10)),
    "a Python number": lambda q, k, at: (q.clamp(max=q.max().item() - 2), k),
    "the next key": lambda q, k, at: (q, k.roll(-1, dims=2)),
    "a list": lambda q, k, at: (q, k / len(k[0, 0].tolist())),
    "untracked data": lambda q, k, at: (q, k / (1 + k.data.max())),
    "a lookup in the keys": lambda q, k, at: (q, k * k.take(k.long() * 0 - 1)),
    "the queries as keys": lambda q, k, at: (q / 2, q / 2),
    "one layer": lambda q, k, at: (q, k - k.mean() * at.layer * (at.head == 3)),
}


@pytest.mark.parametrize("rule", READING_AHEAD.values(), ids=READING_AHEAD)
def test_a_rule_that_reads_ahead_is_refused_unless_allowed(rule):
    model, ids = tiny_model(), token_ids(1, 12)
    expected, _ = dense(model, ids, rule)
    with kit.remap_positions(model, rule), pytest.raises(kit.KitError, match="reads_ahead=True"):
        model(ids)
    kit.remap_positions(model, rule, reads_ahead=True)
    assert_same_logits(logits(model, ids), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_rule_for_each_token_is_called_once_so_it_may_draw_noise_or_hold_a_tensor(mode):
    model, ids = tiny_model(), token_ids(1, 12)
    offsets = torch.rand(1, 1, 12, 1, device=DEVICE)
    returned = []

    def noisy(q_pos, k_pos, at):
        skip = random.random() * offsets.flatten()[k_pos.long()].to(k_pos.dtype)
        factor = 1 + at.head / at.head.max()
        returned.append((q_pos / factor + offsets, k_pos + skip + torch.rand_like(k_pos)))
        return returned[-1]

    with kit.remap_positions(model, noisy), mode():
        got = logits(model, ids)
    assert len(returned) == 2
    assert_same_logits(got, dense(model, ids, lambda q, k, at: returned[at.layer])[0])


def test_a_rule_that_counts_key_slots_is_refused_where_they_are_not_the_positions():
    def by_slot(q_pos, k_pos, at):
        return q_pos / 2, torch.arange(k_pos.shape[2], device=DEVICE)[:, None] / 2

    def halved(q_pos, k_pos, at):
        return q_pos / 2, k_pos.flip(2).flip(2) / 2

    model, ids = tiny_model("mistral"), token_ids(1, 12)
    restarting = torch.arange(12, device=DEVICE)[None] % 5
    passes = [
        lambda: logits(model, padded_batch()),
        lambda: logits(model, ids, position_ids=restarting, use_cache=False),
        lambda: model.generate(ids, max_new_tokens=2, pad_token_id=0),
    ]
    with kit.remap_positions(model, halved):
        expected = logits(model, ids)
        for run in passes:
            run()
    kit.remap_positions(model, by_slot)
    assert_same_logits(logits(model, ids), expected)
    for run in passes:
        with pytest.raises(kit.KitError, match="padding or other texts"):
            run()


def test_a_common_shift_and_a_random_skip_do_not_read_ahead():
    model, ids = tiny_model(), token_ids(1, 12)
    plain = logits(model, ids)
    with kit.remap_positions(model, lambda q, k, at: (q - k.max(), k - k.max())):
        assert_same_logits(logits(model, ids), plain)

    def skipping(q_pos, k_pos, at):
        skip = torch.randint(100, ()).item()
        return q_pos + skip * (q_pos > 4), k_pos + skip * (k_pos > 4)

    torch.manual_seed(1)
    expected, _ = dense(model, ids, skipping)
    kit.remap_positions(model, skipping)
    torch.manual_seed(1)
    assert_same_logits(logits(model, ids), expected)


@pytest.mark.parametrize(
    ("rule", "options", "named"),
    [
        (lambda q, k: (q, k), {}, r"position_mod\(q_pos, k_pos, at\)"),
        (lambda q, k, at: q, {}, "two tensors or numbers"),
        (lambda q, k, at: (q, None), {}, "two tensors or numbers"),
        (lambda q, k, at: (q - k.mT, k), {}, r"\[B, H, T, pairs\], here \[1, 4, 12, 8\]"),
        (lambda q, k, at: (q - k, k), {}, "from its own positions"),
        (lambda q, k, at: (q, k.expand(1, 2, -1, 1)), {}, "must return a k_pos"),
        (lambda q, k, at: (q.log(), k), {}, "not finite"),
        (by_kv_head, {"window": -1}, "window"),
        (by_kv_head, {"window": [1, 2, 3]}, "3 numbers for 2 layers"),
        (by_kv_head, {"damping": 1}, "no damping="),
        (by_kv_head, {"position_mod": by_kv_head}, "either"),
        (None, {}, "either"),
    ],
)
def test_mistakes_are_named(rule, options, named):
    model = tiny_model()
    with pytest.raises(kit.KitError, match=named), kit.remap_positions(model, rule, **options):
        model(token_ids(1, 12))
    assert kit.active_patches(model) == []
