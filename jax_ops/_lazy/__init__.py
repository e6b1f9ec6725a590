"""Lazy logits: a model's last projection, read from its jaxpr and left unevaluated."""
