"""Top-k against torch.sort, on the GPU in gpu mode and in the interpreter otherwise."""

import math

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import gpulab
from gpulab.kernels.topk import radix_passes, radix_topk, reference
from gpulab.kernels.topk.plans import STRATEGIES
from gpulab.lab.modes import device, mode

ON_GPU = mode() == "gpu"


def sprinkle(x, share, value):
    return x.masked_fill(torch.rand_like(x) < share, value)


def columns(x):
    return torch.arange(x.shape[-1], device=x.device)


DATA = {
    "normal": lambda x: x,
    "ascending": lambda x: x.sort().values,
    "descending": lambda x: x.sort(descending=True).values,
    "all equal": lambda x: torch.full_like(x, -3.0),
    "ties": lambda x: x.round(),
    "signed zeros": lambda x: x * 0,
    "clustered": lambda x: 1 + x.abs() / 1e5,
    "any bits": lambda x: torch.randint_like(x, -(2**31), 2**31, dtype=torch.int32).view(x.dtype),
    "NaNs": lambda x: sprinkle(sprinkle(x, 0.01, math.nan), 0.01, -math.nan),
    "infinities": lambda x: sprinkle(sprinkle(x, 0.3, -math.inf), 0.002, math.inf),
    "nearly all -inf": lambda x: sprinkle(x, 0.998, -math.inf),
    "all -inf": lambda x: torch.full_like(x, -math.inf),
    # Winners crowd into a few lanes, so the pool overflows.
    "periodic": lambda x: x + 10 * (columns(x) % 256 < 3),
    "periodic and rising": lambda x: torch.where(columns(x) % 256 < 3, 9.0 + columns(x), x),
}


def make(kind, *shape, seed=0):
    torch.manual_seed(seed)
    return DATA[kind](torch.randn(*shape, device=device()))


def assert_is_topk(result, x, k):
    values, indices = result
    # On CUDA, torch sorts a NaN whose sign bit is set last.
    expected = x.masked_fill(x.isnan(), math.nan).sort(descending=True).values[..., :k]
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)
    assert indices.dtype == torch.int64
    assert torch.equal(x.gather(-1, indices).view(torch.int32), values.view(torch.int32))
    assert (indices.sort().values.diff() > 0).all()


@st.composite
def problems(draw, longest, largest_k):
    n = draw(st.integers(1, 40) | st.integers(1, longest))
    k = draw(st.integers(1, min(n, largest_k)))
    kind, rows = draw(st.sampled_from(list(DATA))), draw(st.integers(1, 3))
    return make(kind, rows, n, seed=draw(st.integers(0, 99))), k


@given(problems(20_000, 100))
def test_topk(problem):
    assert_is_topk(gpulab.topk(*problem), *problem)


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(problems(200_000, 20_000) if ON_GPU else problems(2500, 300))
def test_radix_select(strategy, problem):
    assert_is_topk(radix_topk(*problem, strategy), *problem)


@given(problems(3000, 3000))
def test_reference(problem):
    assert_is_topk(reference.select(*problem), *problem)


@given(problems(3000, 3000))
def test_kernels_find_the_references_histograms(problem):
    found, expected = radix_passes(*problem), reference.passes(*problem)
    assert torch.equal(found.histograms.long(), expected.histograms)
    assert torch.equal(found.kth_key, expected.kth_key)


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=2, max_size=2))
def test_keys_keep_the_order_and_the_bits(pair):
    x = torch.tensor(sorted(pair))
    keys = reference.to_keys(x)
    assert keys[0] < keys[1] or x[0] == x[1]
    assert torch.equal(reference.to_values(keys).view(torch.int32), x.view(torch.int32))


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize(("rows", "n", "k"), [(2, 3001, 12), (1, 17_000, 20)])
def test_every_kind_of_data(kind, rows, n, k):
    x = make(kind, rows, n)
    assert_is_topk(gpulab.topk(x, k), x, k)


def test_a_row_cut_into_spans():
    x = make("ties", 1, 2**20 + 77)
    x[0, -1], x[0, 5000:5004] = -math.nan, 9.0
    assert_is_topk(gpulab.topk(x, 12), x, 12)


@pytest.mark.triton
@pytest.mark.parametrize(("n", "k"), [(300, 7), (2049, 2049)])
def test_torch_never_selects_or_sorts_for_us(n, k):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert not any(word in op.name() for word in ("topk", "sort", "kthvalue"))
            return op(*args, **kwargs or {})

    x = make("NaNs", 1, n)
    with Watch():
        result = gpulab.topk(x, k)
    assert_is_topk(result, x, k)


LAYOUTS = {
    "one dimension": lambda x: x[0, 0],
    "three dimensions": lambda x: x,
    "storage offset": lambda x: x.flatten()[1:401].view(2, 200),
    "padded rows": lambda x: x[..., 3:150],
    "last position": lambda x: x[:, -1],
    "expanded rows": lambda x: x[0, :1].expand(3, -1),
    "every other column": lambda x: x[0, :, ::2],
    "transposed": lambda x: x.transpose(0, 1),
}


@pytest.mark.parametrize("select", [gpulab.topk, radix_topk])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(select, layout):
    x = LAYOUTS[layout](make("normal", 2, 2, 200))
    assert_is_topk(select(x, 5), x, 5)


@pytest.mark.parametrize(
    ("shape", "k"), [((3, 5), 0), ((0, 5), 2), ((2, 0), 0), ((), 1), ((1,), 1)]
)
def test_empty_and_scalar(shape, k):
    x = torch.ones(shape, device=device())
    result, expected = gpulab.topk(x, k), torch.topk(x, k)
    assert torch.equal(result.values, expected.values)
    assert torch.equal(result.indices, expected.indices)


def test_gradients_reach_the_winners():
    x = torch.tensor([1.0, 5.0, 3.0], device=device(), requires_grad=True)
    gpulab.topk(x, numpy.int64(2)).values.sum().backward()
    assert x.grad.tolist() == [0, 1, 1]


@pytest.mark.triton
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: gpulab.topk(x, 9), RuntimeError, "k=9 is larger than dimension 1, which has 8"),
        (lambda x: gpulab.topk(x, -1), RuntimeError, "negative"),
        (lambda x: gpulab.topk(x, 1.5), TypeError, "integer"),
        (lambda x: gpulab.topk(x, 1, dim=2), IndexError, "dim=2"),
        (lambda x: gpulab.topk(x, 1, dim=0), NotImplementedError, "last dimension"),
        (lambda x: gpulab.topk(x, 1, largest=False), NotImplementedError, "largest=False"),
        (lambda x: gpulab.topk(x.half(), 1), NotImplementedError, "float16"),
        (lambda x: radix_topk(x, 1, "first block"), ValueError, "own kernel"),
        (lambda x: radix_passes(x, 0), ValueError, "at least 1"),
    ],
)
def test_errors_name_the_cause(call, error, words):
    with pytest.raises(error, match=words):
        call(make("normal", 2, 8))


@pytest.mark.triton
def test_the_floor_reads_every_value():
    from gpulab.kernels import floor

    x = make("normal", 3 * floor.BLOCK + 5)
    assert torch.equal(floor.read(x), torch.stack([part.max() for part in x.split(floor.BLOCK)]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        (1, 10**6, 100),
        (1, 40_000_003, 100),
        (3, 5_000_000, 2048),
        (70, 2**20 + 1, 300),
        (300, 50_257, 50),
        (2200, 16_384, 1000),
        (70_000, 100, 8),
        (2, 3_000_001, 70_000),
        (5, 4096, 4096),
    ],
)
def test_every_plan_on_every_kind_of_data(rows, n, k):
    for kind in DATA:
        x = make(kind, rows, n)
        assert_is_topk(gpulab.topk(x, k), x, k)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategies_with_more_blocks_than_run_at_once(strategy):
    for kind in DATA:
        x = make(kind, 2, 30_000_001)
        assert_is_topk(radix_topk(x, 100, strategy), x, 100)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [3, 3000])
def test_a_row_past_32_bit_indices(k):
    n = 2**32 + 5000
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 5 * n:
        pytest.skip("needs 22 GB")
    x = torch.zeros(n, device="cuda")
    places = torch.arange(k, device="cuda") * (n // k) + n // k - 1
    x[places] = torch.arange(1.0, k + 1, device="cuda")
    assert torch.equal(gpulab.topk(x, k).indices, places.flip(0))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "n", "k"), [(1, 10**6, 100), (1, 10**7, 100), (300, 50_257, 50), (2, 10**5, 3000)]
)
def test_a_captured_graph_follows_its_input(rows, n, k):
    x, graph = make("normal", rows, n), torch.cuda.CUDAGraph()
    gpulab.topk(x, k)
    with torch.cuda.graph(graph):
        result = gpulab.topk(x, k)
    for kind in ("ties", "periodic", "NaNs"):
        x.copy_(make(kind, rows, n))
        graph.replay()
        assert_is_topk(result, x, k)
