"""The capstone's decoder, against transformers' own `generate`."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gpulab
from gpulab import lab
from gpulab.lab.course import PACKAGE
from gpulab.lab.errors import LabError
from gpulab.lessons import capstone
from gpulab.lessons.capstone.attention import fits
from gpulab.lessons.capstone.weights import random_t5
from gpulab.lessons.cond_predicates.models import as_if_on_gpu

TEXTS = (
    ["translate English to German: The house is wonderful, and the garden behind it is large."],
    ["translate English to French: No."],
    ["summarize: GPUs are fast. Hosts are slow, so they launch ahead.", "cola sentence: Hi", ""],
)
TINY = {"num_layers": 2, "d_model": 32, "d_kv": 8, "d_ff": 16, "num_heads": 2, "vocab_size": 64}


def as_graphs(model, **sizes):
    program = capstone.use_our_attention(capstone.export_step(model, **sizes))
    return gpulab.BranchGraphs(gpulab.MoveCondPredicateToCpuPass()(program))


def tokens(*ids):
    ids = torch.tensor([ids], device=lab.device())
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@pytest.fixture(scope="module")
def tiny():
    """Shaped like Flan-T5, whose feed-forward is gated and whose output is not scaled."""
    model = random_t5(**TINY, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    return model.to(lab.device()), as_graphs(model, rows=3, room=16)


def test_greedy_output_is_that_of_transformers_whatever_came_before():
    model, tokenizer = capstone.load("google-t5/t5-small")  # random weights, if offline
    step, greedy = as_graphs(model), capstone.graphed(capstone.Sampler(1), model)
    encoder = capstone.graphed_encoder(model)
    for texts in (*TEXTS, TEXTS[0]):
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
        for length, encode in ((3, None), (30, encoder)):
            expected = model.generate(**inputs, max_new_tokens=length).cpu()
            assert capstone.generate(model, step, greedy, inputs, length, encode).equal(expected)


def test_nothing_that_an_input_leaves_reaches_the_next(tiny):
    model, step = tiny
    capstone.generate(model, step, capstone.Sampler(1), tokens(9, 8, 7, 6, 5), 16)
    for name in ("source", "mask", "layers.0.past", "layers.1.cache"):
        step.get_buffer(name).fill_(torch.nan)
    logits, inputs = [], tokens(3, 4)
    output = capstone.generate(
        model, step, lambda x: logits.append(x) or x[:, 2:].argmax(-1) + 2, inputs, 16
    )
    expected = model(**inputs, decoder_input_ids=output[:, :-1].to(model.device)).logits
    torch.testing.assert_close(torch.stack(logits, 1), expected, rtol=1e-4, atol=1e-5)


def test_the_graphed_encoder_pads_without_changing_the_result(tiny):
    model, encoder = tiny[0], capstone.graphed_encoder(tiny[0])
    for batch, size in ((1, 1), (2, 16), (2, 5), (3, 17)):
        ids = torch.randint(2, 64, (batch, size), generator=torch.Generator().manual_seed(size))
        real = torch.arange(size) < torch.tensor([[size], [3], [9]])[:batch]
        ids, real = ids.to(model.device), real.to(model.device)
        expected = model.encoder(ids, attention_mask=real).last_hidden_state
        torch.testing.assert_close(encoder(ids, real), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.triton
@settings(max_examples=20)
@given(
    st.integers(1, 3),
    st.sampled_from([1, 5, 128, 300]),
    st.sampled_from([8, 64]),
    st.sampled_from([(1, 2), (3, 1)]),
    st.floats(0, 1),
)
@example(2, 300, 64, (3, 1), 0.6)  # the first tile is all hidden
def test_the_attention_kernel_is_softmax_over_the_places_in_use(rows, places, width, shape, hidden):
    from gpulab.lessons.capstone import one_query

    torch.manual_seed(places)
    query = torch.randn(rows, 3, 2, 1, width, device=lab.device())[:, 0]
    cache = torch.randn(rows, places, 2, 2, width, device=lab.device())
    keys, values = cache.permute(2, 0, 3, 1, 4)
    bias, first = torch.randn(*shape, 1, places, device=lab.device())[:rows], int(hidden * places)
    bias[..., :first] = -torch.inf
    scores = query.double() @ keys.double().mT + bias
    expected = scores.softmax(-1).nan_to_num() @ values.double()  # torch gives 0 if all are hidden
    cache[:, :first] = torch.nan
    result = one_query.attend(query, keys, values, bias)
    torch.testing.assert_close(result.double(), expected, rtol=1e-4, atol=1e-4)


def test_every_attention_of_a_step_becomes_one_that_the_kernel_takes():
    program = capstone.use_our_attention(capstone.export_step(random_t5(**TINY)))
    calls = program.graph.find_nodes(op="call_function", target=torch.ops.gpulab.attend.default)
    assert len(calls) == 2 * TINY["num_layers"]
    for call in calls:
        query, keys, values, bias = (argument.meta["val"] for argument in call.args)
        assert fits(query, keys, values, bias)
        assert not fits(query, keys.contiguous(), values.contiguous(), bias)
        assert not fits(query.half(), keys, values, bias)


def test_the_pass_moves_every_flag_and_nothing_else():
    program = as_if_on_gpu(capstone.export_step(random_t5(**TINY)))
    constants = gpulab.MoveCondPredicateToCpuPass()(program).constants
    assert [name for name in constants if constants[name].is_cpu] == [
        f"layers.{layer}.filled" for layer in (0, 1)
    ]


def test_each_replay_draws_afresh_from_the_k_likeliest(tiny):
    sample = capstone.graphed(capstone.Sampler(3), tiny[0])
    logits = torch.full((100, 64), -3.0, device=lab.device())
    logits[:, [7, 2, 40]] = torch.tensor([0.5, 0.3, 0.2], device=lab.device()).log()
    torch.manual_seed(0)
    draws = torch.stack([sample(logits) for _ in range(40)]).cpu()
    assert len(draws.unique(dim=0)) == 40
    shares = draws.flatten().bincount(minlength=64)[[7, 2, 40]] / draws.numel()
    assert shares.sum() == pytest.approx(1)
    assert shares.tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.03)


@pytest.mark.gpu
def test_a_token_takes_no_wait_and_the_step_has_two_graphs(tiny, forbid_waits):
    model, step = tiny
    sample = capstone.graphed(capstone.Sampler(5, gpulab.topk), model)
    capstone.generate(model, step, sample, tokens(3, 4), 3)
    token = tokens(5)["input_ids"][0]
    with forbid_waits():
        sample(step(sample(step(token))))
    assert (step.graph_count, sample.graph_count) == (2, 1)


def test_what_does_not_fit_is_refused(tiny):
    with pytest.raises(LabError, match="17 tokens, and the step has room for 16"):
        capstone.generate(*tiny, capstone.Sampler(1), tokens(*range(17)), 4)
    with pytest.raises(LabError, match="4 inputs, and the step holds 3"):
        capstone.encode(*tiny, {name: row.repeat(4, 1) for name, row in tokens(3).items()})
    with pytest.raises(LabError, match="0 to 16 tokens, not 17"):
        capstone.generate(*tiny, capstone.Sampler(1), tokens(3), 17)
    with pytest.raises(LabError, match="k must be at least 1"):
        capstone.Sampler(0)


def test_a_folder_loads_and_another_kind_of_model_is_named(tmp_path, capsys):
    import transformers

    (saved := random_t5(**TINY)).save_pretrained(folder := tmp_path / "mon modèle")
    transformers.ByT5Tokenizer().save_pretrained(folder)
    assert capstone.load(folder)[0].shared.weight.cpu().equal(saved.shared.weight)
    assert f"the weights of {folder}" in capsys.readouterr().out
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(LabError, match=r"is for T5, and .* is a gpt2"):
        capstone.load(tmp_path)
    with pytest.raises(LabError, match="There is no folder"):
        capstone.load(tmp_path / "typo")


def test_offline_there_is_a_message_and_a_stand_in_with_no_retries(tmp_path):
    code = """
import time
from gpulab import lab
from gpulab.lessons import capstone
lab.start()
time.sleep = lambda seconds: print("waits to retry")
model, tokenizer = capstone.load("google-t5/t5-small")
print(tokenizer.batch_decode(tokenizer("Hi", return_tensors="pt").input_ids))
"""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # it never listens, so it refuses each connection
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        offline = os.environ | hub | {"HF_HUB_CACHE": str(tmp_path)}
        printed = subprocess.check_output([sys.executable, "-c", code], env=offline, text=True)
    assert "waits to retry" not in printed
    assert "random weights, because google-t5/t5-small could not be loaded" in printed
    assert "[75, 108, 1]" in printed


def test_the_stored_outputs_are_the_real_models():
    notebook = (PACKAGE.parent / "notebooks" / "11_capstone.ipynb").read_text(encoding="utf-8")
    assert "[source: the weights of google-t5/t5-small]" in notebook
