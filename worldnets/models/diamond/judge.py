"""The recurrent network that reads each transition, and gives its reward and whether it ends."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from worldnets.layers.base import Carry, Composite, by_key
from worldnets.layers.conditioning import patches
from worldnets.layers.unet import UNet
from worldnets.models.diamond.config import Config
from worldnets.models.diamond.denoiser import attending
from worldnets.spaces import Image


class Judge(Composite):
    """An encoder of each camera's two frames, an LSTM, and a head."""

    def __init__(
        self, cameras: Mapping[str, Image], code_dim: int, vector_dim: int, config: Config
    ) -> None:
        super().__init__()
        self.patch, encoders, width = config.patch, {}, vector_dim
        self.action = nn.Linear(code_dim, config.judge_width, bias=False)
        for key, spec in cameras.items():
            encoders[key] = encoder = UNet(
                2 * spec.channels * config.patch**2,
                config.judge_width,
                config.judge_channels,
                config.judge_depths,
                attending(config.judge_attention, config.judge_channels),
                up=False,
            )
            rows, columns = (
                -(-side // (config.patch << len(encoder.downs) - 1)) for side in spec.size
            )
            width += rows * columns * encoder.output_channels
        self.encoders, self.has_cameras = by_key(encoders), bool(cameras)
        self.lstm = nn.LSTMCell(width + (0 if cameras else config.judge_width), config.memory)
        self.widths = [(config.bins or 3) * config.reward, 2 * config.continuation]
        self.head = nn.Sequential(
            nn.Linear(config.memory, config.memory),
            nn.SiLU(),
            nn.Linear(config.memory, sum(self.widths), bias=False),
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.action.weight)
        nn.init.xavier_uniform_(self.lstm.weight_ih)
        nn.init.orthogonal_(self.lstm.weight_hh)
        self.lstm.bias_hh.zero_()
        self.lstm.bias_ih.zero_().chunk(4)[1].fill_(1)  # it starts by remembering

    def forward(
        self, pairs: Sequence[Tensor], vectors: Tensor, codes: Tensor, first: Tensor, carry: Carry
    ) -> tuple[Tensor, Tensor, Carry]:
        """The logits `(N, T, ...)` of the reward, and of going on and ending; and the carry.

        `pairs` `(N, T, 2 C, H, W)` are each camera's frames before and after `codes`. Where
        `first` is set there is no transition, and the memory is cleared.
        """
        condition = self.action(codes)
        parts = [] if self.has_cameras else [condition]
        for encoder, pair in zip(self.encoders, pairs, strict=True):
            seen = encoder(patches(pair.flatten(0, 1), self.patch), condition.flatten(0, 1))
            parts.append(seen.flatten(1).unflatten(0, first.shape))
        memories = []
        for x, is_first in zip(
            torch.cat((*parts, vectors), -1).unbind(1), first.unbind(1), strict=True
        ):
            carry = tuple(
                y.to(carry[0].dtype).masked_fill(is_first[:, None], 0) for y in self.lstm(x, carry)
            )
            memories.append(carry[0])
        reward, end = self.head(torch.stack(memories, 1)).split(self.widths, -1)
        return reward, end, carry
