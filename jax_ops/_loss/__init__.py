"""What losses share: sources of logits, the drivers, reductions and the saved gradient."""
