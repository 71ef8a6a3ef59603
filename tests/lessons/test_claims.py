"""Each timing that the lessons and the docs claim, held against the shipped recordings."""

import pytest

from gpulab import lessons
from gpulab.lab import bench, recording
from gpulab.lab.course import PACKAGE
from gpulab.lessons.cond_predicates.speed import UPSTREAM
from gpulab.lessons.topk_regression import SHAPES, blocks_per_row, summed_bytes

H200_BYTES_PER_MS = 4.8e9


def ms(name, **settings):
    return {label: t["ms"] for label, t in recording.default(name).results(settings).items()}


def cell(name):
    return recording.default(f"cell_{name}").results({})


def profile_times(name, kernel):
    """One kernel's microseconds in each profile that a cell printed."""
    rows = [line.split() for line in cell(name)["printed"].splitlines() if line.startswith(kernel)]
    return [float(row[2]) * {"µs": 1, "ms": 1000}[row[3]] for row in rows]


def test_the_prose_names_the_right_card():
    for name in lessons.experiments():
        assert recording.default(name).machine["gpu"] == "NVIDIA H200"


def test_00_small_is_launch_bound_and_large_is_bandwidth_bound():
    floor = {n: ms("reading", n=n)["floor"] for n in (10**3, 10**5, 10**8, 10**9)}
    assert floor[10**5] < 1.5 * floor[10**3] < 0.015
    assert 8 < floor[10**9] / floor[10**8] < 11
    assert 1 < floor[10**9] / (4e9 / H200_BYTES_PER_MS) < 1.1
    assert ms("reading", n=10**9)["torch"] < 1.15 * floor[10**9]
    assert ms("reading", n=10**5)["torch"] > ms("reading", n=10**6)["torch"]


def test_00_the_naive_stopwatch_lies_and_bytes_predict_fusion():
    naive, honest = (
        float(line.split()[2]) for line in cell("two_stopwatches")["printed"].splitlines()
    )
    assert honest > 3 * naive
    kernels = cell("profile_activation")["returned"]
    fused = kernels.pop("fused")
    (unfused,) = kernels.values()
    assert unfused["launches"] == 3
    assert unfused["ms"] / fused["ms"] == pytest.approx(3.5, rel=0.1)


def test_01_radix_select_costs_five_reads_or_more_whatever_k_is():
    one, hundred, many = (ms("selecting", n=10**8, k=k) for k in (1, 100, 10**4))
    for label in ("torch", "our radix select"):
        assert 5 * one["floor"] < one[label] == pytest.approx(many[label], rel=0.1)
        assert 2 < one["full sort"] / one[label] < 10
    assert hundred["gpulab.topk"] < 1.25 * hundred["floor"]
    assert many["gpulab.topk"] == pytest.approx(many["our radix select"], rel=0.02)
    (adding,), (counting,) = (
        profile_times("profile_torch_topk", kernel)
        for kernel in ("computeDigitCumSum", "computeBlockDigitCounts")
    )
    assert adding == pytest.approx(counting, rel=0.2)


def test_02_the_profile_shows_one_kernel_outgrowing_the_row():
    growth = {
        kernel: large / small
        for kernel in ("choose_digit", "count_digits", "gather_winners")
        for small, large in [profile_times("profile_regression", kernel)]
    }
    assert growth.pop("choose_digit") > 8
    assert max(growth.values()) <= 4


def test_02_the_regression_grows_with_the_square_of_the_blocks():
    rates = [
        summed_bytes(1, blocks_per_row(1, n)) / (times["every block"] - times["own kernel"])
        for n in (10**8, 3 * 10**8, 10**9)
        for times in [ms("growth", n=n)]
    ]
    assert H200_BYTES_PER_MS < min(rates) <= max(rates) < 1.3 * min(rates)


def test_02_batching_hides_it():
    single, batch = (ms("batching", rows=rows) for rows in (1, 512))
    assert single["every block"] > 4 * single["own kernel"]
    assert batch["every block"] == pytest.approx(batch["own kernel"], rel=0.05)


@pytest.mark.parametrize("shape", SHAPES)
def test_02_the_fix_beats_2_6_and_torch_and_one_read_beats_every_peer(shape):
    times = ms("pull_request", shape=shape)
    assert times["own kernel"] < min(times["torch"], times["last block"])
    times = ms("topk", shape=shape)
    ours, floor = times.pop("gpulab.topk"), times.pop("floor")
    assert len(times) > 2
    assert ours < min(times.values())
    assert (ours > 1.2 * floor) == (shape == "1 × 1e6")


def test_03_one_wait_a_layer_and_gaps_that_close_only_when_wide():
    def waits_and_idle(**settings):
        lanes = recording.default("timeline").results(settings)
        starts, lengths = zip(*lanes["kernels"], strict=True)
        return len(lanes["waits"]), 1 - sum(lengths) / (starts[-1] + lengths[-1])

    (waits, idle), (none, less) = (waits_and_idle(width=2048, flag=f) for f in ("GPU", "CPU"))
    assert (waits, none) == (4, 0)
    assert less < idle / 2
    assert waits_and_idle(width=256, flag="CPU")[1] > 0.5


def test_03_graphs_win_small_batches_and_nothing_matters_on_large_ones():
    small, large = (ms("stepping", layers=4, width=2048, batch=batch) for batch in (8, 8192))
    assert 1 < small["flag on the GPU"] / small["flag on the CPU"] < 2
    assert small["flag on the CPU"] > 3 * small["BranchGraphs"]
    assert max(large.values()) < 1.15 * min(large.values())


@pytest.mark.parametrize(
    ("model", "low", "high"),
    [("12 layers, 8 × 512", 3, 10), ("wide: 8 × 4096", 1, 1.3), ("tiny: 2 layers, 1 × 32", 0, 1)],
)
def test_03_against_the_upstream_fix(model, low, high):
    times = ms("branches", model=model)
    assert low < times[UPSTREAM] / times["BranchGraphs"] < high


@pytest.mark.parametrize(
    ("page", "name"),
    [("README.md", "topk"), *(("docs/speed.md", n) for n in ("topk", "pull_request", "branches"))],
)
def test_the_docs_tables_are_the_recordings(page, name):
    table = bench.speed_table(lessons.experiments()[name], recording.default(name).points)
    assert table in (PACKAGE.parent / page).read_text(encoding="utf-8")
