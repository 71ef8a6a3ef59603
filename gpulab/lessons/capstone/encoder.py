"""T5's encoder, eagerly or as CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn.functional import pad

from gpulab import BranchGraphs

# (tokens, which of them are real) -> (batch, size, width)
type Encode = Callable[[Tensor, Tensor], Tensor]

BUCKET = 16


class Encoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.stack = model.encoder

    def forward(self, ids: Tensor, real: Tensor) -> Tensor:
        hidden: Tensor = self.stack(ids, attention_mask=real).last_hidden_state
        return hidden


def graphed_encoder(model: Any) -> Encode:
    ids = torch.zeros(2, BUCKET, dtype=torch.int64, device=model.device)
    sizes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2
    graphs = BranchGraphs(torch.export.export(Encoder(model), (ids, ids + 1), dynamic_shapes=sizes))

    def encode(ids: Tensor, real: Tensor) -> Tensor:
        size = ids.shape[1]
        padding = (0, -size % BUCKET)  # or each length would need a graph of its own
        hidden: Tensor = graphs(pad(ids, padding), pad(real.long(), padding))
        return hidden[:, :size]

    return encode
