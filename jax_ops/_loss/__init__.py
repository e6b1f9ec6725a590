"""The machinery that all row losses share. The losses themselves are in `_row_losses/`.

A row loss is a function of a few statistics of a row of logits, such as the row's maximum and its
sum of exponentials. A call passes through these files in order:

    entry.py        `LossCall` chooses between the short-row kernel and the general path.
    short_rows.py   One kernel does the whole call, if there are many short rows.
    driver.py       The general path applies labels, weights, reductions and sharded classes.
    operators.py    The primitives compute the statistics and the gradient.
    logits.py       The primitives become kernel calls. For a linear head, `_linear/` does that.

`row_loss.py` says what a loss must supply, and `source.py` what a source of logits must supply.
`scores.py` holds the soft cap, the temperature and the padding. `masking.py`, `saved_gradient.py`
and `vmap_groups.py` hold derivative rules, and `_element_loss.py` uses the first two as well.
"""
