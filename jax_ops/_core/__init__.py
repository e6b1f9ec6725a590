# First, so that an old jaxlib is reported before an import of its newer parts fails.
from jax_ops._core import backend as backend
