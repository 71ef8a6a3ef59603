"""Each timing that the lessons and the docs claim, held against the shipped recordings."""

import re
from collections import namedtuple
from itertools import pairwise

import pytest

import gpulab
from gpulab import lessons
from gpulab.lab import bench, recording
from gpulab.lab.course import PACKAGE
from gpulab.lessons import host_memory
from gpulab.lessons.cond_predicates.speed import UPSTREAM
from gpulab.lessons.one_read_topk.ladder import RUNGS
from gpulab.lessons.one_read_topk.speed import SHAPES as TOPK_SHAPES
from gpulab.lessons.rng_offsets.overlap import SHIFTS
from gpulab.lessons.topk_regression import SHAPES, blocks_per_row, summed_bytes
from gpulab.lessons.unified_memory import SHARES

H200_BYTES_PER_MS = 4.8e9
Diagnosis = namedtuple("Diagnosis", "wall busy waits launches")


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
        card = "H100 80GB HBM3" if name in ("tuning", "generating") else "H200"
        assert recording.default(name).machine["gpu"] == f"NVIDIA {card}"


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
    assert 2 * many["gpulab.topk"] < many["torch"]
    shorter = ms("selecting", n=10**6, k=10**4)
    assert shorter["gpulab.topk"] == pytest.approx(shorter["torch"], rel=0.25)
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


def test_04_large_draws_run_near_the_floor_and_small_dropouts_lose():
    for op, limit in {"rand": 1.06, "dropout float32": 1.1, "dropout bfloat16": 1.1}.items():
        large, small = (ms("drawing", op=op, n=n) for n in (2**28, 4096))
        assert large["gpulab"] < limit * large["floor"] < large["torch"] / 1.25
        assert (small["gpulab"] > small["torch"]) == (op != "rand")
        eager = ms("drawing_eagerly", op=op)
        assert eager["gpulab"] > eager["torch"]


def test_04_only_half_precision_masks_overlap():
    recorded = recording.default("overlap")
    assert recorded.machine["torch"].startswith("2.11")
    for point in recorded.points:
        n, dtype = point["settings"].values()
        at_4 = point["results"]["agreement"][SHIFTS.index(4)]
        assert at_4 == pytest.approx(0.75 if dtype != "float32" and n < 2**24 else 0.5, abs=0.05)


def test_04_the_numbers_by_hand_are_torchs():
    drawn = [gpulab.rand(3, seed=42, offset=offset).tolist() for offset in (0, 4)]
    lines = cell("two_draws")["printed"].splitlines()
    assert [line.split()[2:] for line in lines] == [[f"{x:.7f}" for x in row] for row in drawn]


def test_05_each_rung_is_faster_than_the_last():
    for point in recording.default("ladder").points:
        times = [point["results"][rung]["ms"] for rung in RUNGS]
        assert all(slow > 1.2 * fast for slow, fast in pairwise(times))
    times = ms("ladder", n=2**17)
    assert 2 < times["4 one kernel"] / times["floor"] < 3
    assert times["3 peaks"] == pytest.approx(2 * times["4 one kernel"], rel=0.2)
    assert 10 < float(cell("count_the_floors")["printed"].split()[-2]) < 15


def test_05_no_input_or_shape_is_slower_than_torch():
    for name, gain in (("topk_inputs", 2), ("topk_shapes", 0.95)):
        for point in recording.default(name).points:
            times = ms(name, **point["settings"])
            assert gain * times["gpulab.topk"] < times["torch"], point["settings"]
    normal, crowded = (ms("topk_inputs", design="lanes", input=i) for i in ("normal", "crowded"))
    assert 1.2 * normal["gpulab.topk"] < crowded["gpulab.topk"] < crowded["torch"] / 3


def test_05_peers_win_only_on_a_large_k_or_a_small_input():
    lost = []
    for name, shape in TOPK_SHAPES.items():
        times = ms("topk_shapes", shape=name)
        if times["unsorted"] > min(t for label, t in times.items() if label.startswith(bench.PEER)):
            lost.append(shape.k >= 1000 or shape.rows * shape.n < 10**6)
    assert lost and all(lost)


def test_06_the_cold_start_and_inductors_switch():
    compiling, first, _ = (
        float(line.split()[-2]) for line in cell("time_a_cold_start")["printed"].splitlines()
    )
    assert first > compiling
    assert float(cell("use_ours")["printed"].split()[4]) < 1.5 * compiling
    off, on = (line.split() for line in cell("switch_inductors_launcher")["printed"].splitlines())
    assert float(on[4]) < 0.8 * float(off[4])
    assert float(on[7]) == pytest.approx(float(off[7]), rel=0.15)
    assert "wrote 8 elements" in cell("reuse_the_cubin")["printed"]
    assert "misaligned address" in cell("pass_a_slice")["printed"]


def test_06_launchers_matter_only_for_small_kernels():
    few, many = (ms("launchers", arguments=count) for count in (4, 32))
    assert few["peer: Triton"] > 1.7 * few["StaticLauncher"]
    assert many["StaticLauncher"] / many["torch"] > 1.2 * few["StaticLauncher"] / few["torch"]
    for launches in (1, 16):
        small, large = (
            ms("launching", n=n, arguments=4, launches=launches) for n in (10**4, 10**8)
        )
        assert small["Triton"] > 1.5 * small["ours"] > 2 * small["CUDA graph"]
        assert max(large.values()) < 1.1 * min(large.values())


def test_07_xblock_explains_the_factor_and_masking_does_not():
    narrow, middle, wide = (ms("tiles", size=6, upper=64, XBLOCK=x) for x in (1, 64, 256))
    assert narrow["persistent"] == pytest.approx(0.857, rel=0.03)
    assert all(narrow[kind] > 40 * wide[kind] for kind in ("persistent", "looped"))
    full, emptier = (ms("tiles", size=6, upper=u, XBLOCK=256)["persistent"] for u in (8, 128))
    assert wide["persistent"] / full == pytest.approx(1.15, abs=0.05)
    assert emptier / full == pytest.approx(2, abs=0.3)
    assert (
        min(middle["persistent"], ms("tiles", size=6, upper=8, XBLOCK=64)["persistent"])
        > middle["looped"]
    )
    printed = cell("compile_under_both_rules")["printed"]
    old, new = map(float, re.findall(r"rule: (\S+) ms", printed))
    assert new < old < 2 * new


def test_07_persistent_wins_only_on_a_very_short_inner_axis():
    gains = {
        tuple(point["settings"].values()): times["looped"] / times["persistent"]
        for point in recording.default("sums").points
        for times in [ms("sums", **point["settings"])]
    }
    assert {where for where, gain in gains.items() if gain > 1.1} == {("inner", 2), ("inner", 3)}
    assert min(gains["inner", 64], gains["inner", 256]) > 0.95
    assert 1.7 < 1 / gains["inner", 33] < 2


def numbers(name):
    return [float(text) for text in re.findall(r"\d+\.\d+", cell(name)["printed"])]


def test_08_pinning_pays_on_large_copies_and_two_streams_overlap():
    small, large = (recording.default("copying").results({"KiB": KiB}) for KiB in (4, 4**8))
    assert small["pinned"]["ms"] == pytest.approx(small["pageable"]["ms"], rel=0.5)
    assert large["pageable"]["ms"] > 2 * large["pinned"]["ms"]
    assert 0.6 < 1024 * 4**8 / large["pinned"]["ms"] / 1e6 / large["link"] < 1
    copies, compute, one, two = numbers("overlap_copies")
    assert one == pytest.approx(copies + compute, rel=0.15)
    assert two == pytest.approx(max(copies, compute) + min(copies, compute) / 8, rel=0.15)


def test_08_a_segment_and_a_warm_up_move_the_cost_to_the_start():
    first, cold, cached, reserving, from_segment, _ = numbers("pin_twice")
    assert cold > 10 * max(cached, from_segment) and reserving > 5 * first
    cold, warm = numbers("warm_a_fresh_process")
    assert cold > 5 * warm and "grew by 0 MiB" in cell("warm_a_fresh_process")["printed"]
    last = recording.default("fragmenting").results({"step": 5})
    assert [sum(size for blocks in last[s] for size, _ in blocks) for s in last] == [520, 360]
    assert "of which 0 exist" in cell("size_a_file_both_ways")["printed"].splitlines()[0]


def test_08_torch_2_11_counts_allocated_bytes_rightly_and_active_ones_wrongly(request, capsys):
    steps = cell("ask_the_allocator")["returned"]
    _, allocated, active = steps[-1]
    assert active > allocated
    answer = request.getfixturevalue("cell")(host_memory.count_bytes.solution)
    host_memory.compare_counts(answer, steps)
    assert re.findall(r"torch (\w+)", capsys.readouterr().out) == ["agrees", "differs"]


def test_09_faulting_wins_only_when_few_pages_move():
    at = {share: ms("lookups", MiB=256, touched=share) for share in SHARES}
    scattered = [share for share, t in at.items() if t["faulting"] < 0.7 * t["prefetched"]]
    together = [s for s, t in at.items() if t["faulting, rows side by side"] < t["prefetched"]]
    assert (scattered, together[-1]) == (["0.01%"], "10%")
    assert at["1%"]["faulting"] > 3 * at["1%"]["prefetched"]
    for times in at.values():
        assert times["prefetched"] == pytest.approx(times["pinned copy"], rel=0.25)
        assert times["resident"] < 2 * times["floor"]


def diagnoses(name):
    """The wall clock, busy time, waits and launches of each line that `diagnose` printed."""
    lines = [line for line in cell(name)["printed"].splitlines() if line.startswith("wall clock")]
    return [Diagnosis(*map(int, re.findall(r"\d+", line))) for line in lines]


def test_11_the_waits_go_first_then_the_launches_and_only_then_do_kernels_matter():
    (exported,), (moved,) = diagnoses("diagnose_the_export"), diagnoses("diagnose_moved_flags")
    (graphs,), (_, ours) = diagnoses("diagnose_graphs"), diagnoses("diagnose_our_topk")
    assert (exported.waits, moved.waits) == (6, 0)
    assert moved.wall == pytest.approx(exported.wall, rel=0.1)
    assert exported.busy < exported.wall / 5 and moved.busy < moved.wall / 5
    assert graphs.wall / 2 < graphs.busy == pytest.approx(moved.busy, rel=0.05)
    (attention,) = profile_times("diagnose_graphs", "fmha")
    assert attention + sum(profile_times("diagnose_graphs", "gemv")) > graphs.busy / 2
    (rest,) = re.findall(r"more\) +\d+ +([\d.]+) µs", cell("diagnose_graphs")["printed"])
    assert graphs.busy - 0.8 * float(rest) == pytest.approx(ours.busy, rel=0.03)
    assert moved.wall / moved.launches > 20 and round(moved.busy / moved.launches) == 4


def test_11_replays_draw_afresh():
    rows = re.findall(r"token (\d+) offset (\d+)", cell("replay_the_sampler")["printed"])
    assert len({token for token, _ in rows}) > 2
    assert all(int(a[1]) < int(b[1]) for a, b in pairwise(rows))


def test_11_our_attention_and_the_encoders_graph():
    (before,), (after,) = diagnoses("replay_the_sampler"), diagnoses("diagnose_our_attention")
    (theirs,) = profile_times("diagnose_graphs", "fmha")
    (ours,) = profile_times("diagnose_our_attention", "attend_kernel")
    assert after.busy == pytest.approx(before.busy - 0.8 * theirs, rel=0.05)
    assert ours < max(profile_times("diagnose_our_attention", "gemv"))
    assert before.wall == pytest.approx(diagnoses("diagnose_our_topk")[1].wall, rel=0.05)
    eager, replayed = map(int, re.findall(r"\d+", cell("time_the_encoder")["printed"]))
    assert eager > 10 * after.wall > replayed
    assert replayed < eager / 2


def test_11_which_change_gains_most():
    short, long, batch = (
        list(ms("tuning", batch=batch, length=length, k=50).values())
        for batch, length in ((1, 8), (1, 32), (32, 32))
    )
    gains, later = ([a / b for a, b in pairwise(times)] for times in (short, long))
    flags, graphs, topk, sampler, attention, encoder = gains
    assert graphs > encoder > attention > 1.05 > max(flags, topk, sampler)
    assert later[1] > graphs and later[4] > attention and later[5] < encoder
    assert later[2] == pytest.approx(1.1, abs=0.02)
    assert batch[-1] == pytest.approx(2 * long[-1], rel=0.15)


def test_11_against_generate():
    times = ms("generating", batch=1)
    ours, default, _ = (times.pop(label) for label in ("gpulab", "torch", "floor"))
    assert (int(default / ours), round(min(times.values()) / ours, 1)) == (16, 2.7)  # README


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("README.md", "topk"),
        *(
            ("docs/speed.md", name)
            for name in ("topk_shapes", "topk_eagerly", "pull_request", "branches")
        ),
        *(("docs/speed.md", name) for name in ("drawing", "drawing_eagerly", "launchers", "sums")),
        ("docs/speed.md", "generating"),
    ],
)
def test_the_docs_tables_are_the_recordings(page, name):
    table = bench.speed_table(lessons.experiments()[name], recording.default(name).points)
    assert table in (PACKAGE.parent / page).read_text(encoding="utf-8")
