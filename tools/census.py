"""Try the kit on a tiny random model of every causal LM type that transformers has.

    python -m tools.census              all types; rewrites the counts in docs/families.md
    python -m tools.census gemma2 phi   only these; prints their rows

The reference is the same weights on transformers' eager attention, for two sequences, one of them
left-padded. A loss or a trace must be that of each sequence alone.
"""

import copy
import math
import multiprocessing
import re
import sys
import tempfile
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

import kit
from kit.patches.rope_config import SCALING_KEYS
from tools.tiny_configs import VOCAB, tiny_configs

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
HEADING = "## Which models work"
VERDICTS = ("right", "refused", "no reference", "wrong", "crashed")
TOLERANCE = 2e-3
MOST_PARAMETERS = 50e6
NEW_TOKENS = 12
REAL = torch.arange(24) >= torch.tensor([[0], [7]])
IDS = torch.randint(5, VOCAB - 1, REAL.shape, generator=torch.Generator().manual_seed(1)) * REAL
BATCH = {"input_ids": IDS, "attention_mask": REAL.long()}
TEXTS = [row[real] for row, real in zip(IDS, REAL, strict=True)]


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


Row = dict[str, Outcome]  # by tool
# A check gets the reference model and a copy for the kit. It returns an error, which is held
# against the tolerance.
Check = Callable[[PreTrainedModel, PreTrainedModel], float]


class NoReference(Exception):
    """transformers itself cannot give the result to compare with."""


@contextmanager
def from_transformers() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise NoReference from error


def eager_model(config: PreTrainedConfig) -> PreTrainedModel:
    model = transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32
    )
    return model.eval()


def build(model_type: str) -> PreTrainedModel | None:
    """The first tiny model of this type that runs."""
    for config in tiny_configs(model_type):
        with suppress(Exception):
            with torch.device("meta"):
                if eager_model(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = eager_model(config)
            # Norms and biases start at 1 and 0, which would hide a dropped one.
            for weight in model.parameters():
                if weight.ndim == 1:
                    weight += 0.1 * torch.randn_like(weight)
            if logits(model).isfinite().all():
                return model
    return None


def logits(model: PreTrainedModel) -> Tensor:
    """At the batch's real tokens."""
    return model(**BATCH, use_cache=False).logits.float()[REAL]


def alone(reference: PreTrainedModel, row: int, **options: bool) -> ModelOutput:
    """The reference's output for one text without its padding."""
    with from_transformers():
        return reference(input_ids=TEXTS[row][None], use_cache=False, **options)


def largest(*tensors: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    return torch.stack([tensor.abs().max() for tensor in tensors]).max().item()


def relative_error(got: Tensor, expected: Tensor) -> float:
    return largest(got - expected) / largest(expected)


def load_model(reference: PreTrainedModel, _: PreTrainedModel) -> float:
    with tempfile.TemporaryDirectory() as folder:
        with from_transformers():
            reference.save_pretrained(folder)
        loaded = kit.load_model(folder, dtype="float32", device="cpu")
        return relative_error(logits(loaded), logits(reference))


def loss_by_position(reference: PreTrainedModel, model: PreTrainedModel) -> float:
    errors = []
    for row, losses in enumerate(kit.loss_by_position(model, BATCH)):
        predictions = alone(reference, row).logits[0, :-1].float()
        expected = cross_entropy(predictions, TEXTS[row][1:], reduction="none")
        errors.append(losses[REAL[row, :-1]] - expected)
    return largest(*errors)


def generate(reference: PreTrainedModel, model: PreTrainedModel) -> float:
    for one in (reference, model):
        one.generation_config.eos_token_id = None
        one.generation_config.forced_eos_token_id = None
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    with from_transformers():
        sequences = reference.generate(**BATCH, **options, pad_token_id=0)
    expected = sequences[:, IDS.shape[1] :].tolist()

    prompts = [" ".join(map(str, text.tolist())) for text in TEXTS]
    replies = kit.generate(model, tokenizer_of_numbers(), prompts, **options)
    return 0 if [reply.token_ids for reply in replies] == expected else math.inf


def tokenizer_of_numbers() -> PreTrainedTokenizerFast:
    """It reads "5 17" as the ids 5 and 17."""
    vocabulary = {str(token): token for token in range(VOCAB)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def trace(reference: PreTrainedModel, model: PreTrainedModel) -> float:
    traced = kit.trace(model, BATCH)
    # A model that picks its own top keys breaks ties by their columns, which padding moves.
    picks_keys = hasattr(reference.config.get_text_config(), "index_topk")
    errors = []
    for row, real in enumerate(REAL[:1] if picks_keys else REAL):
        attentions = alone(reference, row, output_attentions=True).attentions or ()
        by_layer = [weights[0] for weights in attentions if weights is not None]
        if len(by_layer) != len(traced.layers):
            raise NoReference
        for layer, by_head in zip(traced.layers, by_layer, strict=True):
            for head, expected in enumerate(by_head):
                errors.append(traced.weights(layer, head, real, real, batch=row) - expected)
    return largest(*errors)


def attribute(reference: PreTrainedModel, model: PreTrainedModel) -> float:
    """The metric against transformers, and each token's effect against autograd."""
    result = kit.attribute(model, IDS[0])
    with from_transformers():
        expected_metric = last_log_probability(reference).item()

    # A token's effect is the gradient of a bias on its scores.
    bias = torch.zeros(IDS.shape[1], requires_grad=True)
    with (
        kit.edit_attention(model, score_mod=lambda score, b, h, q, k: score + bias[k]),
        torch.enable_grad(),
    ):
        last_log_probability(model).backward()
    effects = torch.tensor(result.tokens()["effect"].tolist())
    effect_error = largest(effects - bias.grad) / max(largest(bias.grad), 1)
    return effect_error + abs(result.metric - expected_metric)


def last_log_probability(model: PreTrainedModel) -> Tensor:
    """Of the first text's last token."""
    prediction = model(input_ids=IDS[:1], use_cache=False).logits[0, -2]
    return prediction.log_softmax(-1)[IDS[0, -1]]


def use_kernels(reference: PreTrainedModel, model: PreTrainedModel) -> float:
    patch = kit.use_kernels(model, backend="torch")
    error = relative_error(logits(model), logits(reference))
    return error if patch.launches["torch attention"] else math.inf


def scale_rope(reference: PreTrainedModel, model: PreTrainedModel) -> float:
    kit.scale_rope(model, "linear", factor=2)
    got = logits(model)
    with from_transformers():
        expected = logits(built_with_linear_scaling(reference))
    is_unchanged = got.equal(logits(reference))
    return math.inf if is_unchanged else relative_error(got, expected)


def built_with_linear_scaling(reference: PreTrainedModel) -> PreTrainedModel:
    config = copy.deepcopy(reference.config)
    parameters = config.get_text_config(decoder=True).rope_parameters
    parameters = parameters.get("full_attention", parameters)
    for key in SCALING_KEYS - {"original_max_position_embeddings"}:
        parameters.pop(key, None)
    parameters.update(rope_type="linear", factor=2.0)
    scaled = eager_model(config)
    scaled.load_state_dict(reference.state_dict())
    return scaled


CHECKS = (load_model, loss_by_position, generate, trace, attribute, use_kernels, scale_rope)
TOOLS = [check.__name__ for check in CHECKS]


def outcome_of(check: Check, reference: PreTrainedModel) -> Outcome:
    try:
        error = check(reference, copy.deepcopy(reference))
    except kit.KitError as refusal:
        return Outcome("refused", str(refusal))
    except NoReference:
        return Outcome("no reference")
    except Exception as crash:
        return Outcome("crashed", repr(crash)[:200])
    return Outcome("right") if error < TOLERANCE else Outcome("wrong", f"off by {error:.3g}")


@torch.no_grad()
def row_of(model_type: str) -> Row | None:
    """Each tool's outcome, or None if no tiny model of this type runs."""
    model = build(model_type)
    if model is None:
        return None
    return {check.__name__: outcome_of(check, model) for check in CHECKS}


def report(rows: Mapping[str, Row], tried: int) -> str:
    introduction = (
        "`make census` builds a tiny random model of each causal LM type, which succeeds for "
        f"{len(rows)} of the {tried} in transformers {transformers.__version__}, and compares the "
        'kit with eager transformers on a left-padded batch. "No reference" means that the kit '
        "gave a result, but transformers had none to compare."
    )
    parts = [HEADING, textwrap.fill(introduction, 120), table_of_counts(rows), refusals(rows)]
    return "\n\n".join(parts) + "\n"


def table_of_counts(rows: Mapping[str, Row]) -> str:
    lines = [
        table_row(["Tool", *map(str.capitalize, VERDICTS)]),
        "|---|" + "---:|" * len(VERDICTS),
    ]
    for tool in TOOLS:
        counts = Counter(row[tool].verdict for row in rows.values())
        lines.append(table_row([f"`{tool}`", *(str(counts[verdict]) for verdict in VERDICTS)]))
    return "\n".join(lines)


def refusals(rows: Mapping[str, Row]) -> str:
    """A table with a row for each reason, the commonest first."""
    tools = defaultdict[str, set[str]](set)
    model_types = defaultdict[str, set[str]](set)
    for model_type, row in rows.items():
        for tool, (verdict, detail) in row.items():
            if verdict == "refused":
                reason = in_general(detail)
                tools[reason].add(tool)
                model_types[reason].add(model_type)

    lines = ["| Refusal | Tools | Model types |", "|---|---|---|"]
    for reason in sorted(model_types, key=lambda reason: -len(model_types[reason])):
        names = ", ".join(f"`{tool}`" for tool in TOOLS if tool in tools[reason])
        lines.append(table_row([reason, names, ", ".join(sorted(model_types[reason]))]))
    return "\n".join(lines)


def table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def in_general(message: str) -> str:
    """An error's first sentence, without its folder and with plain words for its class's name."""
    message = re.sub(r"^\S*/\S*: ", "", message)
    sentence = re.split(r"[.:] |\.$", message)[0]
    sentence = re.sub(r"^(This )?\w+Attention\b", "The model's attention", sentence)
    sentence = re.sub(r"^(This )?\w+[A-Z]\w*", "The model", sentence)
    return re.sub(r"\b[A-Z]\w+(Model|Decoder)\b", "the model", sentence) + "."


def in_words(row: Row | None) -> str:
    if row is None:
        return "could not be built"
    notable = {tool: ": ".join(cell) for tool, cell in row.items() if cell.verdict != "right"}
    return str(notable) if notable else "right"


def take_census(model_types: list[str]) -> dict[str, Row]:
    """Each type runs in a process of its own, so that none can affect another."""
    for tool in TOOLS:
        getattr(kit, tool)  # imported once, before the workers fork
    rows = {}
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for model_type, row in zip(model_types, pool.imap(row_of, model_types), strict=True):
            print(model_type, in_words(row), flush=True)
            if row is not None:
                rows[model_type] = row
    return rows


def rewrite_page(section: str) -> None:
    before, _, rest = PAGE.read_text().partition(HEADING)
    after = rest[rest.index("\n## ") :]
    PAGE.write_text(before + section + after)


def main(chosen: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)

    model_types = chosen or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    rows = take_census(model_types)
    if not chosen:
        rewrite_page(report(rows, len(model_types)))
    verdicts = {outcome.verdict for row in rows.values() for outcome in row.values()}
    return 1 if verdicts & {"wrong", "crashed"} else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
