from functools import partial

import pytest
import torch

import kit
from kit import kernels, workbench
from kit.display.figures import as_png
from kit.kernels import reference
from kit.workbench.cases import Case

right = partial(kernels.attention, backend="torch")


def top_left_mask(q, k, v, **options):
    keys = min(q.shape[2], k.shape[2]) if options.get("causal", True) else k.shape[2]
    return right(q, k[:, :, :keys], v[:, :, :keys], **options)


def interleaved_groups(q, k, v, **options):
    group = q.shape[1] // k.shape[1]
    return right(q, k.repeat(1, group, 1, 1), v.repeat(1, group, 1, 1), **options)


def ragged_tile_unwritten(q, k, v, **options):
    queries = q.shape[2]
    rows = queries if queries < 64 else queries // 64 * 64
    out = torch.empty_like(q)
    out[:, :, :rows] = right(q, k, v, **options)[:, :, :rows]
    return out


def ignored_stride(q, k, v, **options):
    return right(q, k.as_strided(k.shape, torch.empty(k.shape).stride()), v, **options)


def window_off_by_one(q, k, v, window=None, **options):
    return right(q, k, v, window=window + 1 if window else None, **options)


def padded_head_scale(q, k, v, scale=None, **options):
    padded = 1 << (q.shape[3] - 1).bit_length()
    return right(q, k, v, scale=scale or padded**-0.5, **options)


def nan_for_a_blind_query(q, k, v, **options):
    out = right(q, k, v, **options)
    return out / out.any(dim=-1, keepdim=True)


def first_rows_spans(q, k, v, spans=None, **options):
    return right(q, k, v, spans=spans if spans is None else spans[:1], **options)


def lse_in_base_two(q, k, v, return_lse=False, **options):
    out, lse = right(q, k, v, return_lse=True, **options)
    return (out, lse * 1.4427) if return_lse else out


def scale_from_v(q, k, v, scale=None, **options):
    return right(q, k, v, scale=scale or v.shape[3] ** -0.5, **options)


def ignored(keyword):
    def attend(q, k, v, **options):
        options.pop(keyword, None)
        return right(q, k, v, **options)

    return attend


def no_running_maximum(q, k, v, **options):
    def overflow(score, *indices):
        return score.float().exp().log()

    return reference.attention(q, k, v, score_mod=overflow, **options)


def half_precision_inside(q, k, v, **options):
    return right(q.half(), k.half(), v.half(), **options).to(q.dtype)


def scales_q_in_place(q, k, v, scale=None, **options):
    return right(q.mul_(scale or q.shape[3] ** -0.5), k, v, scale=1, **options)


def always_float32(q, k, v):
    return right(q, k, v).float()


def is_two_groups_of_two(case):
    return (case.kv_heads, case.group, case.queries) == (2, 2, 1)


# Each fault, and what its smallest case must look like.
FAULTS = {
    "mask alignment": (top_left_mask, lambda case: case == Case(1, 1)),
    "GQA mapping": (interleaved_groups, is_two_groups_of_two),
    "ragged last tile": (ragged_tile_unwritten, lambda case: case == Case(65)),
    "ignored stride": (ignored_stride, lambda case: case.layout != "contiguous"),
    "window edge": (window_off_by_one, lambda case: case.window == 1),
    "scale of the padded head": (padded_head_scale, lambda case: case.head_dim == 80),
    "empty rows": (nan_for_a_blind_query, lambda case: case.cached < 0 or case.spans),
    "spans of one batch row": (first_rows_spans, lambda case: case.spans and case.batch == 2),
    "prefix": (ignored("prefix"), lambda case: case.prefix),
    "pairing": (ignored("pairing"), lambda case: case.pairing == "adjacent"),
    "soft cap": (ignored("softcap"), lambda case: case.softcap),
    "sinks": (ignored("sinks"), lambda case: case.sinks),
    "lse in base 2": (lse_in_base_two, lambda case: case.return_lse),
    "scale from V": (scale_from_v, lambda case: case.v_dim),
    "always causal": (ignored("causal"), lambda case: not case.causal),
    "overflow": (no_running_maximum, lambda case: case.gain > 1),
    "low precision": (half_precision_inside, lambda case: case == Case()),
    "changed input": (scales_q_in_place, lambda case: case == Case()),
    "exception": (lambda q, k, v: q @ k, lambda case: case == Case()),
    "wrong dtype": (always_float32, lambda case: case.dtype != torch.float32),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_shrunk(fault):
    function, is_telling = FAULTS[fault]
    check = workbench.check_attention(function)
    assert not check.passed
    assert is_telling(check.smallest.case), check
    assert str(check.smallest.case) in repr(check)


def wrong_sign(x, cos, sin, **options):
    return reference.rope(x, cos, -sin, **options)


def pairing_ignored(x, cos, sin, **options):
    return reference.rope(x, cos, sin)


def first_rows_table(x, cos, sin, **options):
    return reference.rope(x, cos[:1], sin[:1], **options)


def unrotated_channels_lost(x, cos, sin, **options):
    rotates = torch.arange(x.shape[3], device=x.device) < 2 * cos.shape[2]
    return reference.rope(x, cos, sin, **options) * rotates


@pytest.mark.parametrize(
    "fault", [wrong_sign, pairing_ignored, first_rows_table, unrotated_channels_lost]
)
def test_a_planted_rope_fault_is_caught(fault):
    assert "off by" in workbench.check_rope(fault).smallest.problem


@pytest.mark.parametrize(
    ("kernel", "check_it"),
    [(kernels.attention, workbench.check_attention), (kernels.rope, workbench.check_rope)],
    ids=["attention", "rope"],
)
def test_the_kits_own_kernels_pass_with_gradients(backend, kernel, check_it):
    check = check_it(partial(kernel, backend=backend), gradients=True)
    assert check.passed, check
    assert not check.skipped
    assert all(launch.startswith("torch") == (backend == "torch") for launch in check.launches)


def test_a_wrong_gradient_is_caught_on_request():
    def detached_keys(q, k, v):
        return right(q, k.detach(), v)

    assert workbench.check_attention(detached_keys).passed
    check = workbench.check_attention(detached_keys, gradients=True)
    assert "gradient of k" in check.smallest.problem


def test_keywords_that_a_function_lacks_are_reported_as_untested():
    check = workbench.check_attention(lambda q, k, v, window=None: right(q, k, v, window=window))
    assert check.passed
    assert "spans=" in repr(check)
    assert "window" not in check.skipped


def test_the_picture_shows_where_the_error_lies():
    figure = workbench.check_attention(ragged_tile_unwritten).plot()
    unwritten_rows = figure.axes[0].images[0].get_array().mask.any(axis=1)
    assert unwritten_rows.nonzero()[0].tolist() == [64]
    assert as_png(figure)


def test_after_a_pass_the_picture_shows_the_margin():
    check = workbench.check_attention(right)
    figure = check.plot()
    longest_bar = max(bar.get_width() for bar in figure.axes[0].patches)
    assert longest_bar == check.table["error"].max() < 1
    assert as_png(figure)


def test_a_wrapper_that_cannot_handle_a_log_sum_exp_is_not_failed_for_it():
    check = workbench.check_attention(lambda q, k, v, **options: right(q, k, v, **options).clone())
    assert check.passed
    assert check.skipped["return_lse"] > 0


def test_a_broken_reference_is_an_error_and_no_verdict():
    with pytest.raises(kit.KitError, match="reference itself"):
        workbench.check_attention(right, reference=lambda q, k, v: 1 / 0)
