"""Places a case's arguments on a 2 x 2 mesh, and reads the compiled program's collectives."""

import math
import re

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from support import is_float

SIZES = {"b": 8, "s": 12, "k": 68, "h": 32}
# A layout maps the letters of a case's dimensions to the mesh axes that split them.
LAYOUTS = {
    "batch": {"b": ("x", "y")},
    "rows": {"b": "x", "s": "y"},
    "columns": {"b": "x", "k": "y"},
}


def spec_for(dims, layout):
    return P(*(layout.get(letter) for letter in dims))


def shardings_for(case, mesh, layout):
    return [NamedSharding(mesh, spec_for(dims, layout)) for dims, _ in case.arguments]


def place(case, args, mesh, layout):
    return [
        jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
        for x, sharding in zip(args, shardings_for(case, mesh, layout), strict=True)
    ]


def chooses_layout(case, mesh):
    """On Auto axes a linear loss cannot see its operands' layout, so it chooses one itself."""
    return case.is_linear and bool(mesh.auto_axes)


def transfer_limit(case, args, mesh):
    """Returns the most elements that one collective may move.

    A loss that chooses its layout may move `hidden` or `kernel`, whichever is smaller. Any other
    operator must move less than one device's shard of its main operand.
    """
    main, *others = (x.size for x in args if is_float(x))
    return min(main, others[0]) if chooses_layout(case, mesh) else main // 4 - 1


def largest_transfer(hlo, kinds="all-gather|all-to-all|collective-permute"):
    """Returns the number of elements in the largest result of any collective of those kinds."""
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", hlo)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return max((math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes), default=0)
