"""What docs/api.md promises of each result. tests/test_docs.py holds real results to this."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Result:
    """Lists of names are strings, with spaces between the names."""

    source: str  # what returns it, starting with a name in backticks
    path: str = ""  # of its class, under `kit`
    members: str = ""
    # By the attribute or call that gives the table. "" stands for the result itself.
    columns: dict[str, str] = field(default_factory=dict)


PATCH = "name active undo"
COMPARED = "short_ppl short_cost long_ppl vs_recent vs_recent_low vs_recent_high far_ppl far_tokens"
HEAD_SCORES = "entropy distance sink previous duplicate induction"
COMPILED = (
    "kernel target registers spill_bytes shared_kb limit_kb fits occupancy matrix "
    "async_copies loop_instructions per_mflop loop_spills waits loop_bytes"
)
# By the heading that they come under.
RESULTS = {
    "Specs": [
        Result(
            "`read_spec`, whose [fields are listed with the families](families.md#a-spec)",
            "config.spec:ModelSpec",
            "table layer weight_bytes cache_bytes to_transformers",
            {"table()": "value source"},
        ),
        Result(
            "`spec.rope`",
            "rope.spec:RopeSpec",
            "kind theta factor width pairs pairing trained_length params attention_factor "
            "frequencies table plot",
            {"table()": "frequency wavelength stretch trained_turns full_turn"},
        ),
        Result(
            "`estimate_memory`",
            "config.compare_specs:MemoryEstimate",
            "table lengths plot explore",
            {"table": "weights_gb cache_gb total_gb fits", "lengths": "longest max_length"},
        ),
    ],
    "Loading": [
        Result(
            "`load_report`",
            "model.load_report:LoadReport",
            "source licence repairs notes dtype device attention quantization revision adapter",
        ),
    ],
    "Generating": [
        Result(
            "`generate`",
            "generation.result:Generation",
            "text token_ids prompt_ids tokens_per_second finish choices",
        ),
        Result(
            "`generation.choices()`",
            "generation.choices:Choices",
            "table plot",
            {"table": "token probability runners_up"},
        ),
    ],
    "Patches": [
        Result("`ablate_heads` and `remap_positions`", "patches.patch:Patch", PATCH),
        Result("`edit_attention`", "patches.edit_attention:EditPatch", f"{PATCH} tiles_skipped"),
        Result("`use_kernels`", "patches.use_kernels:KernelPatch", f"{PATCH} backend launches"),
        Result("`scale_rope`", "patches.scale_rope:RopePatch", f"{PATCH} rope"),
        Result(
            "`shift_attention`",
            "patches.shift_attention:ShiftPatch",
            f"{PATCH} group_ratio mask plot",
        ),
        Result("`supports`, a DataFrame", columns={"": "works reason"}),
    ],
    "Attention": [
        Result(
            "`trace` and `load_trace`",
            "tracing.result:Trace",
            "input_ids layers num_heads weights pooled head_scores received entropy_by_position "
            "pair_scores pair_usage plot_pair_usage plot_entropy view without_values save",
            {"head_scores()": f"layer head kv_head {HEAD_SCORES}"},
        ),
        Result(
            "`trace.pair_scores`",
            "tracing.pair_scores:PairScores",
            "table plot",
            {"table": "score content position"},
        ),
        Result(
            "`trace.view`",
            "tracing.view:AttentionView",
            "tokens explore to_html plot_heads plot_map plot_query plot_received shade",
        ),
        Result(
            "`view.explore`, a widget",
            "tracing.explorer.widget:Explorer",
            "layer head query key shade rows cols score mode log_scale side figure zoom close",
        ),
    ],
    "Attribution": [
        Result(
            "`attribute`",
            "tracing.attribution:Attribution",
            "metric effects edges heads tokens confirm view",
            {
                "edges()": "layer head query key weight effect",
                "heads()": "layer head effect",
                "tokens()": "position effect",
                "confirm()": "layer head query key weight effect measured",
            },
        ),
    ],
    "Evaluation": [
        Result(
            "`compare_methods`, whose table has its interval only with several documents, and ends "
            "in `ppl a-b` columns",
            "evaluation.comparison:Comparison",
            "table losses far trained_length conclusion about partial versus plot plot_far save",
            {"table": COMPARED},
        ),
        Result(
            "`compare_answers`, whose `answers` also has the questions' own columns",
            "evaluation.answer_comparison:AnswerComparison",
            "answers table about partial table_by versus plot save",
            {
                "answers": "method question generated correct loss answer length prompt",
                "table": "accuracy low high loss questions",
            },
        ),
        Result(
            "`passkey`",
            "evaluation.passkey:PasskeyResult",
            "table partial plot",
            {"table": "length depth control trials correct accuracy loss"},
        ),
        Result("`retrieval_heads`, a DataFrame", columns={"": "layer head key_weight"}),
    ],
    "RoPE": [
        Result(
            "`fit_rope`",
            "rope_tools.fit_rope:RopeFit",
            "options table history best_step held_out interrupted plot plot_factors plot_history",
            {"table": "yarn fitted", "history": "training_loss validation_loss"},
        ),
        Result(
            "`explain_rope`, whose table ends in a `stretch, label` column for each scaling",
            "rope_tools.explain_rope:RopeExplanation",
            "table pairs decay distances longest plot plot_wavelengths plot_stretch plot_decay "
            "plot_distances plot_longest",
            {"table": "wavelength trained_turns full_turn"},
        ),
        Result(
            "`rope_lab`, a widget whose `runs` also has the `ppl a-b` columns",
            "rope_tools.widget:RopeLab",
            "kind controls options runs losses measure clear close",
            {"runs": f"{COMPARED} code"},
        ),
    ],
    "Quantization": [
        Result(
            "`quantize`",
            "quantization.quantize:Quantization",
            "scheme bytes table",
            {"table": "held_as note"},
        ),
        Result(
            "`compare_quantization`",
            "quantization.compare_quantization:QuantizationComparison",
            "table layer_errors head_shifts plot plot_layers plot_heads",
            {"table": "mb tokens_per_second ppl kl top1 decode_ppl decode_kl decode_top1"},
        ),
        Result(
            "`find_outliers`",
            "quantization.find_outliers:Outliers",
            "table plot",
            {"table": "weight activation channel"},
        ),
    ],
    "Fine-tuning": [
        Result("`prepare_for_training`", "training.prepare:Preparation", "changes"),
        Result(
            "`add_value_head`",
            "training.value_head:ValueModel",
            "pretrained_model v_head forward save_pretrained",
        ),
    ],
    "Large models": [
        Result(
            "`plan_blocks`", "loading.blocks:Plan", "table shards bytes", {"table": "bytes tensors"}
        ),
        Result(
            "`load_blocks`",
            "loading.blocks:Blocks",
            "indices parts layers forward new_cache embed norm head",
        ),
        Result("`load_split`", "distributed.split_model:Split", "model ranges close"),
    ],
    "Workbench": [
        Result(
            "`check_attention`, `check_rope` and `check`",
            "workbench.checks:Check",
            "passed table smallest skipped unchecked unreached launches edits plot",
            {"table": "case error problem"},
        ),
        Result(
            "`compile_report` and `kernel_report`",
            "workbench.compiler_report:CompileReport",
            "table ptx lines edits",
            {"table": COMPILED, "lines": "kernel target function line source instructions in_loop"},
        ),
        Result(
            "`trial`",
            "workbench.trials:Trial",
            "table first_diverging_layer kl loss_before loss_after loss_change launches "
            "milliseconds edits decoding",
            {"table": "error noise limit phase"},
        ),
    ],
}
