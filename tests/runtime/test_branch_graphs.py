"""Without a GPU these run the same two halves of each program, with no graphs."""

import programs
import pytest
import torch
from programs import CASES, ON_GPU, SHAPE, STAYED, assert_same_over_calls, runnable
from torch.export import Dim

from gpulab import BranchGraphs, MoveCondPredicateToCpuPass
from gpulab.lab.modes import device

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA needs a CUDA build")
ROWS = {"dynamic_shapes": ({0: Dim("rows", max=50)},)}


def graphs_of(body, max_graphs=32, **options):
    program, reference = programs.export(body, **options)
    program = runnable(MoveCondPredicateToCpuPass()(program))
    return BranchGraphs(program, max_graphs), reference


@pytest.mark.parametrize("case", [name for name, (_, ends) in CASES.items() if STAYED not in ends])
def test_cases(case):
    graphs, reference = graphs_of(CASES[case][0])
    assert_same_over_calls(graphs, reference, calls=14)
    assert (graphs.graph_count > 0) == ON_GPU


@pytest.mark.parametrize("case", ["a cache", "a step counter", "the input is changed"])
def test_functional_exports(case):
    assert_same_over_calls(*graphs_of(CASES[case][0], functional=True))


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_programs_with_few_graphs(seed):
    graphs, reference = graphs_of(programs.random_body(seed, gpu_predicates=False), max_graphs=2)
    assert_same_over_calls(graphs, reference, calls=20)
    assert graphs.graph_count <= 2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions cannot export this")
def test_a_branch_that_writes_its_own_flag():
    body = """
        def fill(x):
            self.cache.copy_(self.linear(x))
            self.a.fill_(True)
            return x + self.cache
        return cond(self.a, lambda x: x + self.cache, fill, (x,))
    """
    with torch.no_grad():
        assert_same_over_calls(*graphs_of(body))


def test_new_shapes_and_a_branch_on_the_shape():
    body = """
        x = branch(self.a, x)
        return branch(x.shape[0] > 4, x).reshape(x.shape[0], 2, 2) / x.shape[0]
    """
    graphs, reference = graphs_of(body, **ROWS)
    assert_same_over_calls(graphs, reference, calls=12, shapes=[(3, 4), (9, 4), (2, 4)])
    with pytest.raises(ValueError, match=r"`x` is torch.float32 of shape \(51, 4\)"):
        graphs(torch.ones(51, 4, device=device()))


def test_a_cpu_program_with_keywords_and_nested_results():
    body = "return {'y': branch(x.sum() > 0, x) * scale['by'] + scale['plus'], 'n': [3, None]}"
    module, x = programs.module_of(body, "cpu", arguments="x, scale"), torch.ones(SHAPE)
    scale = {"by": torch.tensor(2.0), "plus": torch.tensor(10.0)}
    graphs = BranchGraphs(torch.export.export(module, (x,), {"scale": scale}))
    result = graphs(-x, scale=dict(reversed(scale.items())))
    assert (result["y"].unique().tolist(), result["n"], graphs.graph_count) == ([2.0], [3, None], 0)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (CASES["computed from the input"][0], "predicate of `cond` is on the GPU.*the input `x`"),
        ("return branch(x.sum().item() > 0, x)", "predicate of `cond` is on the GPU"),
        (CASES["a persistent flag"][0], "persistent buffer `saved`"),
        (
            "y = branch(self.on_cpu, x)\nself.on_cpu.copy_(x.sum() > 0)\nreturn y",
            "`copy_`.*wait for GPU",
        ),
        ("return branch(self.a, x).nonzero()", "`nonzero`.*wait for GPU"),
    ],
)
def test_gpu_data_is_refused_by_name(body, words):
    with pytest.raises(ValueError, match=words):
        graphs_of(body)


def test_a_program_that_skipped_the_pass_is_told_so():
    with pytest.raises(ValueError, match="MoveCondPredicateToCpuPass"):
        BranchGraphs(programs.export(CASES["a flag"][0])[0])


def test_a_bad_call_is_refused_before_any_state_changes():
    graphs, _ = graphs_of(CASES["a step counter"][0])
    x = torch.ones(SHAPE, device=device())
    for args, error, words in [
        ((x[:1],), ValueError, "dynamic_shapes"),
        ((x.double(),), ValueError, "float64"),
        ((x, x), TypeError, "as they were passed to export"),
        ((x.clone().requires_grad_(),), ValueError, "no gradients"),
    ]:
        with pytest.raises(error, match=words):
            graphs(*args)
    assert graphs.get_buffer("step") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["a cache", "the GPU reads a CPU counter", "the input is changed"])
def test_no_waits_even_in_inference_mode(case, forbid_waits):
    graphs, reference = graphs_of(CASES[case][0])
    with torch.inference_mode():
        assert_same_over_calls(graphs, reference)
        x = torch.ones(SHAPE, device="cuda")
        with forbid_waits():
            for _ in range(3):
                graphs(x)
    assert graphs.graph_count == 2


@pytest.mark.gpu
def test_graphs_share_their_memory():
    body = """
        self.step.add_(1)
        x = branch(self.step > 0, x) - 1
        return (x.repeat(2**22, 1) + self.step.item()).sum()  # 200 MB for each of two tensors
    """
    graphs, x = graphs_of(body)[0], torch.zeros(SHAPE, device="cuda")
    graphs(x)
    before = torch.cuda.memory_reserved()
    assert [float(graphs(x)) / (12 * 2**22) for _ in range(6)] == pytest.approx(list(range(2, 8)))
    assert graphs.graph_count == 7
    assert torch.cuda.memory_reserved() < before + 10**8


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
def test_graphs_outlive_torchs_cublas_workspaces(bias):
    linear, x = torch.nn.Linear(8192, 64, bias).cuda(), torch.randn(4, 8192, device="cuda")
    program = torch.export.export(linear.requires_grad_(False), (x,))
    streams = set()
    for _ in range(3):
        graphs = BranchGraphs(program)
        graphs(x)
        stream = graphs._stream.cuda_stream
        streams.add(stream)
        in_use = {
            segment["address"]
            for segment in torch.cuda.memory_snapshot()
            if segment["stream"] == stream and segment["active_size"] > 2**19
        }
        torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does before it records a graph
        torch.cuda.empty_cache()
        assert in_use <= {segment["address"] for segment in torch.cuda.memory_snapshot()}
        torch.testing.assert_close(graphs(x), linear(x))
        del graphs
    assert len(streams) < 3  # a dead instance's stream serves the next


@pytest.mark.gpu
def test_random_numbers_are_fresh_on_every_replay():
    graphs, _ = graphs_of("return branch(self.a, x) + torch.rand_like(x)")
    x = torch.zeros(SHAPE, device="cuda")
    assert len({float(graphs(x).sum()) for _ in range(4)}) == 4
