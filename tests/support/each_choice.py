"""Each-choice coverage: a few of a test's parameter combinations that together use every value."""

from collections import Counter, defaultdict


def covering_subset(combinations):
    """Takes a dict from keys to sets of values. Returns few keys whose sets hold every value."""
    uses, chosen, left = Counter(), [], dict(combinations)

    def benefit(key):
        return sum(not uses[value] for value in left[key]), -sum(uses[value] for value in left[key])

    while left and benefit(best := max(left, key=benefit))[0]:
        chosen.append(best)
        uses.update(left.pop(best))
    return chosen


def redundant_items(items):
    """Returns the pytest items whose parameter values all occur in other items of the same test.

    One entry of a `parametrize` list counts as one value, so a test with a single list loses
    nothing. Items that need a GPU may be skipped, so they stand in for no others.
    """
    tests = defaultdict(dict)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("gpu"):
            tests[item.function][item] = _values(item)
    return {item for test in tests.values() for item in test.keys() - covering_subset(test)}


def _values(item):
    params, lists = item.callspec.params, [m.args[0] for m in item.iter_markers("parametrize")]
    groups = [x.replace(" ", "").split(",") if isinstance(x, str) else x for x in lists]
    # The other parameters belong to fixtures.
    groups += [[name] for name in params.keys() - {name for group in groups for name in group}]
    return {tuple((name, id(params[name])) for name in group) for group in groups}
