"""Try the kit on a tiny random model of every causal LM type that transformers has.

    python -m tools.census              all types; rewrites the counts and refusals in docs/families.md
    python -m tools.census gemma2 phi   only these; prints their rows

The reference is the same weights on transformers' eager attention, for two sequences, one of them left-padded.
A loss or a trace must be that of each sequence alone.
"""

import collections
import copy
import multiprocessing
import re
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import kit
from kit.patches.scale_rope import SCALING_KEYS
from tools.tiny_configs import VOCAB, tiny_configs

PAGE, HEADING = Path(__file__).parents[1] / "docs" / "families.md", "## Which models work"
TOLERANCE, MOST_PARAMETERS, NEW_TOKENS = 2e-3, 50e6, 12
REAL = torch.arange(24) >= torch.tensor([[0], [7]])
IDS = torch.randint(5, VOCAB - 1, REAL.shape, generator=torch.Generator().manual_seed(1)) * REAL
BATCH = {"input_ids": IDS, "attention_mask": REAL.long()}


class NoReference(Exception):
    """transformers itself cannot give the result to compare with."""


def from_transformers(compute):
    try:
        return compute()
    except Exception as error:
        raise NoReference from error


def eager_model(config):
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).eval()


def logits(model):
    return model(**BATCH, use_cache=False).logits.float()


def logit_error(got, expected):
    return (got - expected)[REAL].abs().max() / expected[REAL].abs().max()


def build(model_type):
    """The first tiny model of this type that runs, or None."""
    for make_config in tiny_configs(model_type):
        try:
            with torch.device("meta"):
                if eager_model(config := make_config()).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = eager_model(config)
            for weight in model.parameters():
                if (
                    weight.ndim == 1
                ):  # norms and biases start at 1 and 0, which would hide a dropped one
                    weight += 0.1 * torch.randn_like(weight)
            if logits(model)[REAL].isfinite().all():
                return model
        except Exception:
            continue
    return None


# Each check gets the reference model and a copy for the kit, and returns an error to hold against the tolerance.
def load_model(reference, _):
    with tempfile.TemporaryDirectory() as folder:
        from_transformers(lambda: reference.save_pretrained(folder))
        return logit_error(
            logits(kit.load_model(folder, dtype="float32", device="cpu")), logits(reference)
        )


def alone(reference, row, **options):
    """The reference's output for one text without its padding."""
    return from_transformers(
        lambda: reference(input_ids=IDS[row, REAL[row]][None], use_cache=False, **options)
    )


def loss_by_position(reference, model):
    errors = []
    for row, losses in enumerate(kit.loss_by_position(model, BATCH)):
        expected = cross_entropy(
            alone(reference, row).logits[0, :-1].float(), IDS[row, REAL[row]][1:], reduction="none"
        )
        errors.append((losses[REAL[row, :-1]] - expected).abs().max())
    return torch.stack(errors).max()


def generate(reference, model):
    for one in (reference, model):
        one.generation_config.eos_token_id = one.generation_config.forced_eos_token_id = None
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    expected = from_transformers(lambda: reference.generate(**BATCH, **options, pad_token_id=0))[
        :, IDS.shape[1] :
    ]
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCAB)}, "3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    prompts = [" ".join(map(str, row[real].tolist())) for row, real in zip(IDS, REAL, strict=True)]
    outs = kit.generate(
        model, transformers.PreTrainedTokenizerFast(tokenizer_object=words), prompts, **options
    )
    return [out.token_ids for out in outs] != expected.tolist()


def trace(reference, model):
    traced = kit.trace(model, BATCH)
    errors = []
    # A model that picks its own top keys breaks ties by their columns, which padding moves.
    picks_keys = hasattr(reference.config.get_text_config(), "index_topk")
    for row, real in enumerate(REAL[:1] if picks_keys else REAL):
        expected = [
            one
            for one in alone(reference, row, output_attentions=True).attentions or ()
            if one is not None
        ]
        if len(expected) != len(traced.layers):
            raise NoReference
        for layer, weights in zip(traced.layers, expected, strict=True):
            for head in range(weights.shape[1]):
                errors.append(
                    (traced.weights(layer, head, real, real, batch=row) - weights[0, head])
                    .abs()
                    .max()
                )
    return torch.stack(errors).max()


def attribute(reference, model):
    """The metric against transformers, and each token's effect against autograd on a bias on its scores."""
    result, bias = kit.attribute(model, IDS[0]), torch.zeros(IDS.shape[1], requires_grad=True)
    metric = from_transformers(lambda: reference(input_ids=IDS[:1], use_cache=False).logits)[
        0, -2
    ].log_softmax(-1)
    with (
        kit.edit_attention(model, score_mod=lambda score, b, h, q, k: score + bias[k]),
        torch.enable_grad(),
    ):
        model(input_ids=IDS[:1], use_cache=False).logits[0, -2].log_softmax(-1)[
            IDS[0, -1]
        ].backward()
    error = (
        torch.tensor(result.tokens()["effect"].tolist()) - bias.grad
    ).abs().max() / bias.grad.abs().max().clamp(min=1)
    return error + abs(result.metric - metric[IDS[0, -1]])


def use_kernels(reference, model):
    patch = kit.use_kernels(model, backend="torch")
    return logit_error(logits(model), logits(reference)) + (not patch.launches["torch attention"])


def scale_rope(reference, model):
    def built_scaled():
        config = copy.deepcopy(reference.config)
        parameters = config.get_text_config(decoder=True).rope_parameters
        parameters = parameters.get("full_attention", parameters)
        for key in SCALING_KEYS - {"original_max_position_embeddings"}:
            parameters.pop(key, None)
        parameters.update(rope_type="linear", factor=2.0)
        (scaled := eager_model(config)).load_state_dict(reference.state_dict())
        return logits(scaled)

    kit.scale_rope(model, "linear", factor=2)
    return logit_error(logits(model), from_transformers(built_scaled)) + logits(model).equal(
        logits(reference)
    )


CHECKS = (load_model, loss_by_position, generate, trace, attribute, use_kernels, scale_rope)


def outcome(check, reference):
    """(verdict, detail)."""
    try:
        error = float(check(reference, copy.deepcopy(reference)))
    except kit.KitError as refusal:
        return "refused", str(refusal)
    except NoReference:
        return "no reference", ""
    except Exception as crash:
        return "crashed", repr(crash)[:200]
    return ("right", "") if error < TOLERANCE else ("wrong", f"off by {error:.3g}")


@torch.no_grad()
def row_of(model_type):
    model = build(model_type)
    return model_type, model and {check.__name__: outcome(check, model) for check in CHECKS}


def report(rows, tried):
    verdicts = ("right", "refused", "no reference", "wrong", "crashed")
    introduction = (
        f"`make census` builds a tiny random model of each causal LM type, which succeeds for {len(rows)} of the "
        f"{tried} in transformers {transformers.__version__}, and compares the kit with eager transformers on a "
        'left-padded batch. "No reference" means that the kit gave a result, but transformers had none to compare.'
    )
    lines = [HEADING, "", textwrap.fill(introduction, 120), ""]
    lines += [
        f"| Tool | {' | '.join(map(str.capitalize, verdicts))} |",
        "|---|" + "---:|" * len(verdicts),
    ]
    refusals = collections.defaultdict(lambda: collections.defaultdict(list))
    for tool in (check.__name__ for check in CHECKS):
        counts = collections.Counter(row[tool][0] for row in rows.values())
        lines.append(f"| `{tool}` | {' | '.join(str(counts[verdict]) for verdict in verdicts)} |")
        for model_type, (verdict, detail) in ((name, row[tool]) for name, row in rows.items()):
            if verdict == "refused":
                refusals[_general(detail)][model_type].append(tool)
    lines += ["", "| Refusal | Tools | Model types |", "|---|---|---|"]
    for reason, by_type in sorted(refusals.items(), key=lambda item: -len(item[1])):
        tools = ", ".join(
            f"`{tool}`" for tool in dict.fromkeys(tool for its in by_type.values() for tool in its)
        )
        lines.append(f"| {reason} | {tools} | {', '.join(by_type)} |")
    return "\n".join(lines) + "\n"


def _general(message):
    """The first sentence of an error, with plain words in place of its folder and its class's name."""
    sentence = re.split(r"[.:] |\.$", re.sub(r"^\S*/\S*: ", "", message))[0]
    sentence = re.sub(r"^(This )?\w+Attention\b", "The model's attention", sentence)
    return re.sub(r"^(This )?\w+[A-Z]\w*", "The model", sentence) + "."


def main(chosen):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for check in CHECKS:
        getattr(kit, check.__name__)  # imported once, before the workers fork
    types, rows = chosen or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), {}
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for model_type, row in pool.imap(row_of, types):
            notable = row and {
                tool: ": ".join(cell) for tool, cell in row.items() if cell[0] != "right"
            }
            print(
                model_type, "could not be built" if row is None else notable or "right", flush=True
            )
            rows |= {model_type: row} if row else {}
    if not chosen:
        before, _, rest = PAGE.read_text().partition(HEADING)
        PAGE.write_text(before + report(rows, len(types)) + rest[rest.index("\n## ") :])
    return any(
        verdict in ("wrong", "crashed") for row in rows.values() for verdict, _ in row.values()
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
