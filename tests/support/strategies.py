"""What the Hypothesis tests share."""

import numpy as np
from hypothesis import strategies as st

generators = st.integers(0, 2**32).map(np.random.default_rng)
# Powers of two are where a pack, a team or a part ends.
widths = st.builds(
    lambda power, step: max(2**power + step, 1), st.integers(0, 16), st.integers(-2, 2)
)
