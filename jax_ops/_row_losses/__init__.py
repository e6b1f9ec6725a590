"""The row losses, each with its formula and its argument checks. `_loss/` runs them."""
