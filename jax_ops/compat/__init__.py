"""Drop-in replacements: change one import and keep the rest of the program.

| module                   | replaces                             |
| ------------------------ | ------------------------------------ |
| `jax_ops.compat.optax`   | `optax.losses`                       |
| `jax_ops.compat.nnx`     | `flax.nnx.Dropout`                   |
| `jax_ops.compat.linen`   | `flax.linen.Dropout`                 |
| `jax_ops.compat.equinox` | `equinox.nn.Dropout`                 |

Import the one you need by name; this package loads none of them, and so no framework.
docs/migration.md lists where results differ from the originals'.
"""
