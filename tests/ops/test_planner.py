"""The GPU planner, compiled for the host and given the limits of GPUs that are not here."""

import itertools
import os
import subprocess
from collections import namedtuple
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[2]
Device = namedtuple("Device", "multiprocessors shared_bytes max_cluster")
Problem = namedtuple(
    "Problem", "tasks packs staged summed revisited lookahead scratch", defaults=(1, 0, 0, 4, 0)
)
Plan = namedtuple("Plan", "size block cluster resident plain slot_bytes first_sum shared_bytes")
# The most shared memory that a block may opt in to, and the largest portable cluster.
DEVICES = {
    "sm_75": Device(40, 64 * 1024, 1),
    "sm_80": Device(108, 163 * 1024, 1),
    "sm_86": Device(82, 99 * 1024, 1),
    "sm_90": Device(132, 227 * 1024, 8),
    "sm_90 slice": Device(16, 227 * 1024, 2),
    "sm_100": Device(148, 227 * 1024, 8),
    "sm_120": Device(170, 99 * 1024, 8),
}
REDUCE_BYTES = 2048
every_device = pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    program = tmp_path_factory.mktemp("planner") / "plan"
    sources = ROOT / "tests/ops/planner_main.cc", ROOT / "cuda/loop/gpu/planner.cc"
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++17", f"-I{ROOT}/cuda", *sources, "-o", program], check=True)

    def run(device, *problems):
        lines = "\n".join(" ".join(map(str, device + problem)) for problem in problems)
        out = subprocess.check_output([program], input=lines, text=True).splitlines()
        return [Plan(*map(int, line.split())) for line in out]

    return run


def pack_problems():
    packs = sorted({max(2**n + step, 0) for n in range(29) for step in (-1, 0, 1, 2**n // 3)})
    # Planes staged, planes summed, whether revisited, and the lookahead, as the kernels have them.
    kinds = [(staged, 0, 0, 4) for staged in range(7)]
    kinds += [(staged, 0, 1, lookahead) for staged in range(1, 5) for lookahead in (4, 8)]
    kinds += [(staged, summed, 1, 2) for staged in range(1, 7) for summed in (0, 1, 2, 4, 6)]
    tasks = 1, 7, 500, 10**6
    return [Problem(t, p, *kind) for t, p, kind in itertools.product(tasks, packs, kinds)]


@every_device
def test_every_plan_can_be_launched_and_keeps_the_contracts(device, plan):
    problems = pack_problems()
    for problem, p in zip(problems, plan(device, *problems), strict=True):
        why = problem, p
        assert p.shared_bytes + REDUCE_BYTES <= device.shared_bytes, why
        assert p.block % 32 == 0 and 32 <= p.block <= 256, why
        assert 1 <= p.cluster <= device.max_cluster, why
        if p.size <= 32:
            assert p.size in (1, 2, 4, 8, 16, 32) and p.cluster == 1, why
        else:
            assert p.size == p.block * p.cluster, why

        own_packs = -(-max(problem.packs, 1) // p.size)
        planes = problem.staged + problem.summed * p.resident
        slots = own_packs if p.resident else min(own_packs, problem.lookahead)
        assert p.slot_bytes >= planes * p.block * 16, why
        assert p.shared_bytes >= slots * p.slot_bytes, why
        assert problem.revisited or not p.resident, why
        assert p.plain or p.cluster == 1, why
        if p.resident and problem.summed:
            assert p.first_sum >= problem.staged * p.block * 16, why
        else:
            assert p.first_sum < 0 and p.plain == (not problem.summed), why


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("sm_75", 30_720),
        ("sm_80", 40_960),
        ("sm_86", 36_864),
        ("sm_90", 458_752),
        ("sm_100", 458_752),
        ("sm_120", 294_912),
    ],
)
def test_widest_bfloat16_row_that_is_read_once(name, most, plan):
    rows = (Problem(8192, packs, 1, 0, 1, 8) for packs in (most // 8, most // 8 + 1))
    assert [p.resident for p in plan(DEVICES[name], *rows)] == [True, False]


@pytest.mark.parametrize(
    ("classes", "arrays", "blocks"),
    [(32768, 1, 1), (50257, 1, 2), (50257, 2, 3), (262144, 1, 8), (151936, 2, 6)],
)
def test_a_row_takes_the_fewest_blocks_that_leave_room_for_others(classes, arrays, blocks, plan):
    [p] = plan(DEVICES["sm_90"], Problem(8192, classes // 8 + 1, arrays, 0, 1, 8))
    assert (p.cluster, p.resident) == (blocks, True)


@pytest.mark.parametrize(
    ("features", "threads", "blocks"), [(128, 8, 1), (768, 32, 1), (4096, 256, 1), (5120, 320, 2)]
)
def test_threads_with_column_sums_have_equally_many_packs(features, threads, blocks, plan):
    [p] = plan(DEVICES["sm_90"], Problem(16384, features // 8, 3, 6, 1, 2))
    assert (p.size, p.cluster, p.resident) == (threads, blocks, True)


@every_device
def test_narrow_rows_share_a_warp_and_few_rows_fill_a_block(device, plan):
    narrow, many, few = plan(device, Problem(10**7, 1), Problem(10**6, 512), Problem(4, 512))
    assert (narrow.size, many.size, few.size) == (1, 32, 256)


@every_device
def test_a_block_has_scratch_only_if_it_fits(device, plan):
    positions = [1, 33, 1024, 1025, 1900, 3000, 5000, 7100, 7300, 10**6]
    problems = [Problem(8, n, scratch=32 * n) for n in positions]
    for n, p in zip(positions, plan(device, *problems), strict=True):
        assert p.size == p.block == min(-(-n // 32) * 32, 1024)
        assert p.shared_bytes == (32 * n if 32 * n <= device.shared_bytes - 3072 else 0)


@every_device
def test_every_plan_for_sampling_can_be_launched(device, plan):
    sizes = itertools.product([1, 7, 64, 140, 10**6], [2, 129, 16385, 70001, 2**30], [400, 57408])
    problems = [
        Problem(rows, width, revisited=1, scratch=scratch) for rows, width, scratch in sizes
    ]
    for problem, p in zip(problems, plan(device, *problems), strict=True):
        assert p.size == p.block and p.block % 32 == 0 and 32 <= p.block <= 1024
        assert p.cluster in (1, 2, 4, 8) and p.cluster <= device.max_cluster
        assert p.cluster == 1 or problem.tasks * p.cluster <= device.multiprocessors
        assert p.shared_bytes == problem.scratch


@pytest.mark.parametrize(
    ("rows", "width", "threads", "blocks"),
    [
        (7, 16385, 544, 2),
        (14, 40000, 1024, 4),
        (7, 70001, 1024, 8),
        (126, 70001, 1024, 1),
        (700, 9001, 160, 1),
    ],
)
def test_the_shapes_in_the_sampling_tests_reach_each_size_of_cluster(
    rows, width, threads, blocks, plan
):
    [p] = plan(DEVICES["sm_90"], Problem(rows, width, revisited=1, scratch=20000))
    assert (p.block, p.cluster) == (threads, blocks)
