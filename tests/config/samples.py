"""What the tests of configs share."""

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 100,
    "max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def assert_same_config(ours, theirs):
    ours = ours.to_dict()
    theirs = theirs.to_dict()
    differing = {key for key in ours | theirs if ours.get(key) != theirs.get(key)}
    allowed = {"_name_or_path", "auto_map"}  # a checkpoint's code is never named
    if not theirs.get("head_dim"):
        allowed.add("head_dim")  # a null one becomes the quotient
    assert differing <= allowed
