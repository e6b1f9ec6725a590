"""The linear head: logits that are `hidden @ matrix + bias`, and are never all in memory at once.

A call of a `linear_` loss becomes a `Job`. `plan.py` decides how to run the job, `execution.py`
carries that plan out, and the modules in `routes/` do the arithmetic on one device.
"""
