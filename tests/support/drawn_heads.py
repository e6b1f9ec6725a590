"""Draws a model's head from the operations that lazy_logits supports."""

import jax
import jax.numpy as jnp
import numpy as np

from support import normal


class Head:
    """`head(parameters)` gives logits. `names` lists the operations that were drawn."""

    def __init__(self, rng, rows=None, classes=None, allows_masks=True):
        """With `rows` and `classes`, the logits have that shape."""
        self.rng, self.parameters, self.names, self.steps = rng, {}, [], []
        self.keeps_shape = rows is not None
        self.shape = (
            *(rows or rng.integers(1, 5, 2).tolist()),
            classes or int(rng.choice([18, 34])),
        )
        self.first = self._projection()
        anywhere = [self._factor, self._factor, self._cast, self._rows, self._classes, self._call]
        self._draw([*anywhere, self._bias, self._adapter, self._finite_mask], 4)
        if rng.random() < 0.5:
            # A mask may come before the soft cap, which maps its -inf to a finite value.
            self._draw([self._mask], 1)
            cap = float(rng.choice([1, 3, 30]))
            self._add("tanh", lambda p, x: jnp.tanh(x / cap))
            self._draw(anywhere, 3)
        if allows_masks:
            self._draw([self._mask], 1)
            self._draw([self._rows, self._call, self._positive_factor], 2)

    def __call__(self, parameters):
        x = self.first(parameters)
        for step in self.steps:
            x = step(parameters, x)
        return x

    def _choose(self, options):
        name = [*options][self.rng.integers(len(options))]
        self.names.append(name)
        return options[name]

    def _draw(self, kinds, most):
        for i in self.rng.integers(len(kinds), size=self.rng.integers(most + 1)):
            kinds[i]()

    def _add(self, name, step):
        self.names.append(name)
        self.steps.append(step)

    def _parameter(self, value):
        name = f"p{len(self.parameters)}"
        self.parameters[name] = np.float32(value) if np.ndim(value) == 0 else value
        return lambda p: p[name]

    def _normal(self, *shape, scale=1.0):
        return self._parameter(normal(self.rng, shape, scale=scale))

    def _projection(self):
        *rows, k = self.shape
        x = self._normal(*rows, 6)

        def split(x):
            return x.reshape(*rows, 2, 3)

        def classes_first(h, w):
            return jnp.moveaxis((w @ h.reshape(-1, 6).T).reshape(k, *rows), 0, -1)

        def row_by_row(h, w):
            return jnp.vectorize(lambda row: w @ row, signature="(h)->(k)")(h)

        einsum, groups = jnp.einsum, 2 - k % 2
        forms = {
            "h @ w": ((6, k), jnp.matmul),
            "dot(h, table.T)": ((k, 6), lambda h, w: jnp.dot(h, w.T)),
            "weight first": ((k, 6), lambda h, w: einsum("kh,...h->...k", w, h)),
            "two dimensions": ((3, k, 2), lambda h, w: einsum("...ab,bka->...k", split(h), w)),
            "tensordot": ((2, 3, k), lambda h, w: jnp.tensordot(split(h), w)),
            "classes on two axes": (
                (6, groups, k // groups),
                lambda h, w: jnp.tensordot(h, w, 1).reshape(*rows, k),
            ),
            "classes first": ((k, 6), classes_first),
            "vmap": ((k, 6), row_by_row),
            "frozen weight": ((k, 6), lambda h, w: h @ jax.lax.stop_gradient(w.T)),
        }
        shape, project = self._choose(forms)
        weight = self._normal(*shape, scale=0.7)
        return lambda p: project(jnp.sin(x(p)), weight(p))

    def _factor(self):
        value = float(self.rng.choice([0.25, 0.7, 3, -1.3, 30]))
        value = value if abs(value) < 30 or "tanh" in self.names else 1.0
        traced = self._parameter(value * (self.rng.random() < 0.8))
        divisor = self._parameter(1 / value)
        self.steps.append(self._choose({
            f"* {value}": lambda p, x: x * value,
            f"/ {value}": lambda p, x: x / value,
            "/ sqrt": lambda p, x: x / jnp.sqrt(2.0),
            "traced *": lambda p, x: traced(p) * x,
            "traced /": lambda p, x: x / divisor(p).reshape(1),
            "negated": lambda p, x: -x,
        }))  # fmt: skip

    def _positive_factor(self):
        self._add("* 1.5", lambda p, x: x * 1.5)

    def _cast(self):
        self._add("copy", lambda p, x: jnp.array(x, x.dtype))

    def _bias(self):
        bias, scalar = self._normal(self.shape[-1]), self._normal()
        self.steps.append(self._choose({
            "+ bias": lambda p, x: x + bias(p),
            "bias -": lambda p, x: jnp.broadcast_to(bias(p), x.shape) - x,
            "- scalar": lambda p, x: x - scalar(p),
        }))  # fmt: skip

    def _adapter(self):
        other = self._projection()
        self.steps.append(self._choose({
            "+ adapter": lambda p, x: x + 0.3 * other(p),
            "adapter -": lambda p, x: other(p) - x,
            "+ frozen adapter": lambda p, x: x + jax.lax.stop_gradient(other(p)),
        }))  # fmt: skip

    def _masked_classes(self):
        """Returns which classes a mask keeps. It keeps the first eight, where the labels are."""
        keep = self.rng.random(self.shape[-1]) < 0.5
        keep[:8] = True
        return keep

    def _finite_mask(self):
        keep, fill = self._masked_classes(), self._normal()
        self.steps.append(self._choose({
            "where, finite": lambda p, x: jnp.where(keep, x, -7.0),
            "where, traced fill": lambda p, x: jnp.where(~keep, fill(p), x),
            "set, finite": lambda p, x: x.at[..., 9].set(-2.0),
            "add at ids": lambda p, x: x.at[..., np.int32([9, 2, 9])].add(fill(p)),
        }))  # fmt: skip

    def _mask(self):
        keep = self._masked_classes()
        self.steps.append(self._choose({
            "where": lambda p, x: jnp.where(keep, x, -jnp.inf),
            "+ mask": lambda p, x: x + np.where(keep, 0, -np.inf).astype(np.float32),
            "+ where": lambda p, x: x + jnp.where(jnp.arange(len(keep)) < 10, 0, -jnp.inf),
            "set": lambda p, x: x.at[..., 10:].set(-jnp.inf),
            "set ids": lambda p, x: x.at[..., np.flatnonzero(~keep).astype(np.int32)].set(-jnp.inf),
        }))  # fmt: skip

    def _call(self):
        if self.steps:
            wrap = self._choose({"jit": jax.jit, "checkpoint": jax.checkpoint})
            count = self.rng.integers(1, len(self.steps) + 1)
            inner, first = self.steps[-count:], self.first
            del self.steps[-count:]

            def run(p, x):
                x = first(p) if x is None else x
                for step in inner:
                    x = step(p, x)
                return x

            if not self.steps:
                self.first = lambda p: None
            self.steps.append(lambda p, x: wrap(lambda p, x: run(p, x))(p, x))

    def _reshaping(self, options):
        if not self.keeps_shape:
            f = self._choose(options)
            self.shape = jax.eval_shape(f, jax.ShapeDtypeStruct(self.shape, np.float32)).shape
            self.steps.append(lambda p, x: f(x))

    def _classes(self):
        k = max(self.shape[-1] - int(self.rng.choice([1, 6])), 12)
        self._reshaping({
            "leading classes": lambda x: x[..., :k],
            "gathered leading classes": lambda x: x[None][jnp.array([0, 0]), ..., :k],
        })  # fmt: skip

    def _rows(self):
        if len(self.shape) == 1:
            return self._reshaping({"new axis": lambda x: x[None]})
        ids = self.rng.integers(0, self.shape[0], 3, np.int32)
        column = ids.reshape(-1, *[1] * (len(self.shape) - 1))
        self._reshaping({
            "slice": lambda x: x[-2:],
            "stride": lambda x: x[::2],
            "reverse": lambda x: x[::-1],
            "one row": lambda x: x[-1],
            "dynamic slice": lambda x: x[jnp.sum(ids[:1]), ..., : x.shape[-1]],
            "gather": lambda x: x[ids],
            "take": lambda x: jnp.take(x, ids, 0),
            "take_along_axis": lambda x: jnp.take_along_axis(x, column, 0),
            "flatten": lambda x: x.reshape(-1, x.shape[-1]),
            "new axis": lambda x: x[..., None, :],
            "swap": lambda x: x.swapaxes(0, -2),
            "broadcast": lambda x: jnp.broadcast_to(x, (2, *x.shape)),
            "split": lambda x: jnp.split(x, x.shape[0])[-1],
            "unpack": lambda x: [*x][-1],
        })  # fmt: skip
