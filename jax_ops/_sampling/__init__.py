"""Top k and sampling: their operators, their thresholds on shards, and their lazy logits."""
