"""Strategies that several Hypothesis tests use."""

import numpy as np
from hypothesis import strategies as st

generators = st.integers(0, 2**32).map(np.random.default_rng)
# Widths lie near powers of two, where a pack, a thread group or a row's segment ends.
widths = st.builds(
    lambda power, step: max(2**power + step, 1), st.integers(0, 16), st.integers(-2, 2)
)
