"""The source of the `linear_` losses, whose logits are a matrix product that is never whole."""
