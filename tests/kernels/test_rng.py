"""Philox, rand and dropout, against known answers, torch's own numbers and statistics."""

import hashlib

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gpulab
from gpulab.kernels import rng
from gpulab.kernels.backend import resident_threads
from gpulab.kernels.rng import layout, reference
from gpulab.lab.modes import device, mode

H100_THREADS = 270_336
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
seeds = st.integers(-(2**63), 2**64 - 1)
offsets = st.integers(0, 2**62 - 1).map(lambda counter: 4 * counter)

# (size, seed, offset): the start of the SHA-256 of what torch.rand 2.11 drew on an H200,
# which has an H100's threads. `test_the_digests_are_torchs` holds them to any such GPU.
DIGESTS = {
    (1, 0, 0): "bceb900caf0a9eeb",
    (1000, 42, 8): "1395aabdfbc6ff09",
    (270_337, 2**63 + 5, 2**32 - 4): "20856ca96b0fafb1",
    (1_081_345, -1, 2**34 - 4): "63a5f95b0a5c30d5",
    (3_000_001, 7, 2**64 - 8): "99456fb83a22c56d",
    (2**29 + 3, 1234, 2**40): "91a1acf5bc383d10",
}


def digest(tensor):
    return hashlib.sha256(tensor.cpu().numpy()).hexdigest()[:16]


def torch_rand(size, seed, offset):
    generator = torch.Generator("cuda").manual_seed(seed)
    generator.set_offset(offset)
    return torch.rand(size, device="cuda", generator=generator)


@pytest.mark.parametrize(
    ("seed", "counter", "subsequence", "words"),
    [
        (0, 0, 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (-1, -1, -1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            0x299F31D0A4093822,
            0x85A308D3243F6A88 - 2**64,
            0x0370734413198A2E,
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_random123s_known_answers(seed, counter, subsequence, words):
    result = reference.philox(seed, torch.tensor(counter), subsequence)
    assert " ".join(f"{word:08x}" for word in result.tolist()) == words


@pytest.mark.parametrize(("size", "seed", "offset"), DIGESTS)
def test_plain_torch_draws_what_the_gpu_drew(size, seed, offset, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    drawn = gpulab.rand(size, seed=seed, offset=offset, threads=H100_THREADS)
    assert digest(drawn) == DIGESTS[size, seed, offset]


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "seed", "offset"), DIGESTS)
def test_the_digests_are_torchs(size, seed, offset):
    if resident_threads(device()) != H100_THREADS:
        pytest.skip("this GPU draws other numbers")
    assert digest(torch_rand(size, seed, offset)) == DIGESTS[size, seed, offset]


@pytest.mark.gpu
@given(st.floats(0, 25).map(lambda power: int(2**power)), seeds, offsets)
@example(2**29, 1, 4)
@example(2**29 + 1, 2, 2**34 - 4000)
@example(10**9, 3, 2**64 - 4000)
@example(2**31 + 7, 4, 0)
def test_rand_is_torchs_bit_for_bit(size, seed, offset):
    ours = gpulab.rand(size, seed=seed, offset=offset, device="cuda")
    assert ours.equal(torch_rand(size, seed, offset))


@pytest.mark.triton
@given(st.integers(0, 9000), seeds, offsets, st.integers(1, 9))
@example(5000, 2**64 - 1, 2**34 - 4, 1)
def test_the_rand_kernel_agrees_with_plain_torch(size, seed, offset, blocks):
    expected, threads = torch.empty(size), 256 * blocks
    if size:
        running = layout.running_threads(size, threads)
        reference.fill_uniform(expected, seed % 2**64, offset // 4, running)
    drawn = gpulab.rand(size, seed=seed, offset=offset, threads=threads, device=device())
    assert drawn.cpu().equal(expected)


def test_rand_takes_any_shape_and_leaves_torchs_generator_alone():
    state = torch.get_rng_state()
    flat = gpulab.rand(24, seed=1, device=device())
    assert gpulab.rand((2, 3, 4), seed=1, device=device()).equal(flat.view(2, 3, 4))
    assert gpulab.rand((), seed=1, device=device()).equal(flat[0])
    assert gpulab.rand((3, 0), seed=1).shape == (3, 0)
    assert torch.get_rng_state().equal(state)


def test_a_word_that_rounds_to_one_becomes_zero():
    words = torch.tensor([0, 2**32 - 129, 2**32 - 128, 2**32 - 1])
    assert reference.to_uniform(words).tolist() == [2**-33, 1 - 2**-24, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"offset": 6}, "not a multiple of 4"),
        ({"offset": -4}, "offset=-4 must lie"),
        ({"offset": 2**64}, "must lie in"),
        ({"seed": 2**64}, "does not fit 64 bits"),
        ({"seed": -(2**63) - 1}, "does not fit 64 bits"),
        ({"threads": 0}, "positive multiple of 256"),
        ({"threads": 132}, "positive multiple of 256"),
    ],
)
def test_rand_names_a_bad_argument(arguments, words):
    with pytest.raises(ValueError, match=words):
        gpulab.rand(4, **{"seed": 0} | arguments)


@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
@pytest.mark.parametrize("training", [True, False])
def test_dropout_names_a_bad_probability(p, training):
    with pytest.raises(ValueError, match="between 0 and 1"):
        gpulab.dropout(torch.ones(3), p, training)


def test_dropout_at_the_edges():
    x = torch.tensor([1, -2, torch.nan, torch.inf], device=device())
    assert gpulab.dropout(x, 0) is x
    assert gpulab.dropout(x, 0.9, training=False) is x
    torch.testing.assert_close(gpulab.dropout(x, 1), torch.dropout(x, 1, True), equal_nan=True)
    assert gpulab.dropout(x[:0]).shape == (0,)
    assert gpulab.dropout(x[0]).item() in (0, 2)
    with pytest.raises(TypeError, match="floating-point"):
        gpulab.dropout(x.long())


@given(st.integers(1, 5000), st.sampled_from(DTYPES), st.floats(0.01, 0.99), seeds, offsets)
@example(100, torch.float32, 0.5, 0, 2**34 - 8)
def test_element_i_is_decided_by_word_i(n, dtype, p, seed, offset):
    x, seed = torch.randn(n).to(dtype), seed % 2**63
    words = reference.philox(seed, 3 + offset // 4 + torch.arange(n), 0).flatten()[:n]
    kept = (words ^ 2**31) / 2**32 >= p
    state = torch.tensor([seed, 12], device=device())
    out = rng.dropout_at(x.to(device()), state, p, offset).cpu()
    assert (out != 0).equal(kept & (x != 0))
    torch.testing.assert_close(out, (x.float() * kept / (1 - p)).to(dtype))


LAYOUTS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x[1:, :, ::2, 1:],
    "expanded": lambda x: x[:1, :, :1].expand(3, -1, 4, -1),
    "misaligned": lambda x: x.flatten()[1:],
}


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_backward_pass_finds_the_mask_again(layout, dtype):
    x = LAYOUTS[layout](torch.rand(3, 4, 6, 7, device=device()).add(1).to(dtype)).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = gpulab.dropout(x, 0.75)
    kept = y != 0
    assert sum(tensor.nbytes for tensor in saved) == 16
    assert abs(kept.float().mean() - 0.25) < 4 * (0.25 * 0.75 / x.numel()) ** 0.5  # 4 deviations
    assert y.equal(4 * x * kept)
    assert layout == "expanded" or y.stride() == torch.empty_like(x).stride()
    for grad in (torch.randn(x.shape).to(x), x.new_ones(()).expand_as(x)):
        assert torch.autograd.grad(y, x, grad, retain_graph=True)[0].equal(4 * grad * kept)


def test_second_derivatives():
    def seeded(x):
        torch.manual_seed(0)
        return gpulab.dropout(x, 0.3) ** 2

    x = torch.randn(9, dtype=torch.float64, device=device(), requires_grad=True)
    assert torch.autograd.gradgradcheck(seeded, x)


def test_forward_mode_and_torch_func():
    x = torch.ones(200, device=device())
    with forward_ad.dual_level():
        y, tangent = forward_ad.unpack_dual(gpulab.dropout(forward_ad.make_dual(x, 3 * x)))
    assert y.any() and tangent.equal(3 * y)
    grad, total = torch.func.grad_and_value(lambda x: gpulab.dropout(x).sum())(x)
    assert grad.sum() == total > 0


def assert_independent(first, second, p=0.5):
    """No shift of one mask says anything about the other, to five standard deviations."""
    first, second = ((mask != 0).float().flatten() - (1 - p) for mask in (first, second))
    correlations = torch.fft.irfft(torch.fft.rfft(first) * torch.fft.rfft(second).conj())
    assert correlations.abs().max() < 5.5 * p * (1 - p) * len(first) ** 0.5


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_follows_manual_seed_and_shares_nothing_between_calls(dtype):
    ones = torch.ones(2**13, dtype=dtype, device=device())
    torch.manual_seed(5)
    first, second = gpulab.dropout(ones), gpulab.dropout(ones)
    torch.manual_seed(5)
    assert gpulab.dropout(ones).equal(first)
    assert_independent(first, second)
    with pytest.raises(AssertionError):
        assert_independent(first, first.roll(4))


@pytest.mark.parametrize("p", [0.001, 0.1, 0.9])
def test_the_share_dropped_is_p(p):
    torch.manual_seed(0)
    n = 2**26 if mode() == "gpu" else 2**15
    dropped = (gpulab.dropout(torch.ones(n, device=device()), p) == 0).sum()
    assert abs(dropped - p * n) < 4 * (p * (1 - p) * n) ** 0.5


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_redraws_the_same_mask(reentrant):
    x = torch.ones(500, device=device(), requires_grad=True)
    y = checkpoint(lambda x: gpulab.dropout(x) ** 2, x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.equal(2 * y)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_under_torch_compile(checkpointed):
    def twice(x):
        return gpulab.dropout(x) ** 2, gpulab.dropout(x.T).T ** 2

    def step(x):
        return checkpoint(twice, x, use_reentrant=False) if checkpointed else twice(x)

    # Inductor's first compile for a CPU takes half a minute.
    backend = "inductor" if mode() == "gpu" else "aot_eager_decomp_partition"
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for rows in (32, 48):
        x = torch.ones(rows, 64, device=device(), requires_grad=True)
        torch.manual_seed(0)
        first, second = compiled(x)
        (first + second).sum().backward()
        assert x.grad.equal(2 * (first + second))
        assert_independent(first, second.T)
        assert_independent(first, compiled(x)[0])
        torch.manual_seed(0)
        assert compiled(x)[0].equal(first)


def test_opcheck():
    x = torch.randn(5, 6, device=device(), requires_grad=True)
    state = torch.tensor([1, 2], device=device())
    report = torch.library.opcheck(torch.ops.gpulab.dropout.default, (x.T, state, 0.3))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_every_replay_is_fresh_and_equals_an_eager_call(forbid_waits):
    ones = torch.ones(2**14, device="cuda")

    def step():
        return torch.stack([gpulab.dropout(ones), gpulab.dropout(ones)])

    torch.manual_seed(3)
    with forbid_waits():
        eager = [step(), step()]
        drawn = gpulab.rand(1000, seed=1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        masks, captured = step(), gpulab.rand(1000, seed=1, device="cuda")
    torch.manual_seed(3)
    for expected in eager:
        graph.replay()
        assert masks.equal(expected)
    assert_independent(*eager)
    assert captured.equal(drawn)


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2])
def test_past_two_billion_elements_with_no_scratch(step):
    x = torch.ones(step * (2**31 + 5), dtype=torch.float16, device="cuda")[::step]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = gpulab.dropout(x)
    assert torch.cuda.max_memory_allocated() - before < y.nbytes + 2**22
    assert y[-(2**20) :].float().mean().item() == pytest.approx(1, abs=0.01)
    assert_independent(y[: 2**14], y[2**31 - 2**14 + 4 : 2**31 + 4])
