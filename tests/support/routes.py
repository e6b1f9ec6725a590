"""Helpers for the tests that use the fixtures of linear/conftest.py."""

import pytest

from support import custom_calls, exhaustive
from support.heads import check_head

# The routes share their epilogues and their Python, so a test leaves one of them to `test-all`.
on_hopper_first = pytest.mark.parametrize("route", ["hopper", exhaustive("ampere")], indirect=True)
on_ampere_first = pytest.mark.parametrize("route", [exhaustive("hopper"), "ampere"], indirect=True)


def check_on_route(route, args, options, **others):
    """Runs `check_head`, and returns the program's kernels, which must all be the route's."""
    targets = custom_calls(check_head(args, options, route=route, **others).as_text())
    assert targets and all(x.startswith("head_dlogits") or x.endswith(route) for x in targets)
    return targets
