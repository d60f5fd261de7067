"""`kit bench`: each goal is measured beside its baseline, in one run."""
