"""`make test` runs fewer combinations of parameters, but must not lose a value or a test."""

from support.each_choice import redundant_items

pytest_plugins = ["pytester"]

TESTS = """
import pytest

@pytest.mark.parametrize("size", [1, 2, 3, 4, pytest.param(5, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["a", "b"])
def test_crossed(size, dtype): pass

@pytest.mark.parametrize(("size", "dtype"), [(1, "a"), (2, "b"), (1, "b")])
def test_listed(size, dtype): pass

def test_plain(): pass
"""


def test_only_crossed_parameters_lose_combinations(pytester):
    pytester.makeini("[pytest]\nmarkers = gpu")
    items = pytester.getitems(TESTS)
    dropped = {item.name for item in redundant_items(items)}
    assert dropped == {f"test_crossed[{name}]" for name in ("b-1", "a-2", "b-3", "a-4")}
