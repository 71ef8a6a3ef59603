"""The loop around the step: start an input, then choose one token after another."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from gpulab import BranchGraphs
from gpulab.lab.errors import LabError
from gpulab.lessons.capstone.encoder import Encode, Encoder

CHECK_EVERY = 8  # tokens between two looks at whether every row has ended


class Sampler(nn.Module):
    """Draws one of each row's k likeliest tokens. With k = 1 it is greedy."""

    def __init__(self, k: int, topk: Callable[..., Any] = torch.topk) -> None:
        super().__init__()
        if k < 1:
            raise LabError(f"k must be at least 1, not {k}.")
        self.k, self.topk = k, topk

    def forward(self, logits: Tensor) -> Tensor:  # (batch, vocabulary) -> (batch,)
        scores, tokens = self.topk(logits, self.k)
        borders = scores.softmax(-1).cumsum(-1)[:, :-1]
        choice = (borders <= torch.rand_like(scores[:, :1])).sum(-1, keepdim=True)
        chosen: Tensor = tokens.gather(1, choice)[:, 0]
        return chosen


def graphed(sampler: nn.Module, model: Any) -> BranchGraphs:
    logits = torch.zeros(2, model.config.vocab_size, device=model.device)
    return BranchGraphs(torch.export.export(sampler, (logits,), dynamic_shapes=({0: Dim.DYNAMIC},)))


def forget(step: Any, layers: int) -> None:
    step.get_buffer("position").zero_()
    for layer in range(layers):
        step.get_buffer(f"layers.{layer}.filled").fill_(False)
        step.get_buffer(f"layers.{layer}.past").zero_()  # the bias could not hide a NaN


def encode(
    model: Any, step: Any, inputs: Mapping[str, Tensor], encoder: Encode | None = None
) -> Tensor:
    """Put the encoder's output where the step reads it. Returns each row's start token."""
    ids, real = (inputs[name].to(model.device) for name in ("input_ids", "attention_mask"))
    source, mask = step.get_buffer("source"), step.get_buffer("mask")
    (batch, size), (rows, room, _) = ids.shape, source.shape
    if size > room:
        raise LabError(
            f"The input has {size} tokens, and the step has room for {room}. "
            f"Shorten it, or give `export_step` room={size}."
        )
    if batch > rows:
        raise LabError(
            f"There are {batch} inputs, and the step holds {rows}. Give `export_step` rows={batch}."
        )
    source.zero_()[:batch, :size] = (encoder or Encoder(model))(ids, real)
    mask.fill_(-torch.inf)[:batch, 0, 0, :size].masked_fill_(real.bool(), 0)
    return ids.new_full((batch,), model.config.decoder_start_token_id)


def trim(tokens: Tensor, config: Any) -> Tensor:
    """As transformers does: pad each row after its end, and stop where the last one ends."""
    ends = tokens == config.eos_token_id
    after = ends.cumsum(1) > ends.long()
    return tokens.masked_fill(after, config.pad_token_id)[:, ~after.all(0)]


@torch.no_grad()
def generate(
    model: Any, step: Any, sample: Callable[[Tensor], Tensor], inputs: Mapping[str, Tensor],
    length: int, encoder: Encode | None = None,
) -> Tensor:  # fmt: skip
    """The start token and up to `length` more, for each row of a tokenizer's output."""
    if not 0 <= length <= (room := step.get_buffer("source").shape[1]):
        raise LabError(f"The step has room for 0 to {room} tokens, not {length}.")
    forget(step, model.config.num_decoder_layers)
    tokens = [encode(model, step, inputs, encoder)]
    for count in range(1, length + 1):
        tokens.append(sample(step(tokens[-1])))
        if count % CHECK_EVERY == 0:  # looking makes the host wait, so it is done seldom
            ended = (torch.stack(tokens) == model.config.eos_token_id).any(0)
            if ended.all():
                break
    return trim(torch.stack(tokens, 1).cpu(), model.config)
