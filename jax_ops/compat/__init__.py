"""Drop-in replacements and patches: change one line and keep the rest of the program.

| module                   | replaces                                              |
| ------------------------ | ----------------------------------------------------- |
| `jax_ops.compat.optax`   | `optax.losses`                                        |
| `jax_ops.compat.nnx`     | `flax.nnx.Dropout`                                    |
| `jax_ops.compat.linen`   | `flax.linen.Dropout`                                  |
| `jax_ops.compat.equinox` | `equinox.nn.Dropout`                                  |
| `jax_ops.compat.tunix`   | the losses of Tunix's trainers, and its sampler       |
| `jax_ops.compat.keras`   | the loss of a Keras model's `fit`, KerasHub's samplers |

Import the one you need by name; this package loads none of them, and so no framework.
docs/migration.md and docs/trainers.md list where results differ from the originals'.
"""
