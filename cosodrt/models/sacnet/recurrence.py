"""SAC-Net's recurrent translation: hₜ = PReLU(a·hₜ₋₁ + xₜ) along every row and column, both ways.

A step is too little work to fill a GPU, so time goes with the number of steps. Every row and column of
every map therefore becomes one lane of a common scan, which takes as many steps as the longest has cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cosodrt.passes.conventions import RECURRENCE_DOMAIN

_MAX_WASTE = 2
"""Lanes share a scan while padding at most doubles its work. A square pyramid's adds 41 %."""


class _Direction(NamedTuple):
    along: int  # the axis of an N×H×W×C map that is travelled
    across: int
    backwards: bool

    def to_lanes(self, x: Tensor) -> Tensor:
        lanes = x.permute(self.along, 0, self.across, 3)
        return lanes.flip(0) if self.backwards else lanes

    def to_map(self, lanes: Tensor) -> Tensor:
        lanes = lanes.flip(0) if self.backwards else lanes
        return lanes.movedim(0, self.along)


_DIRECTIONS = (
    _Direction(2, 1, True),
    _Direction(2, 1, False),
    _Direction(1, 2, True),
    _Direction(1, 2, False),
)


def _scan(x: Tensor, attenuation: Tensor, slope: Tensor, starts: list[int]) -> Tensor:
    """Steps×N×lanes×1×C inputs and lanes×branches×C weights to steps×N×lanes×branches×C states.

    `starts`, in rising order, has the step at which each lane's padding ends.
    """
    state = attenuation.new_zeros(x.shape[1], *attenuation.shape)
    if torch.onnx.is_in_onnx_export():
        shape = (x.shape[0], *state.shape)
        arguments = (state, x, attenuation, slope)
        return torch.onnx.ops.symbolic(f"{RECURRENCE_DOMAIN}::Attenuate", arguments, dtype=x.dtype, shape=shape)
    states, slope = [], slope.flatten()
    with torch.autocast(x.device.type, enabled=False):  # a long sum needs the weights' precision
        for index, step in enumerate(x.unbind()):  # x[index] would have a gradient as large as all of x
            if index in starts:  # a gradient that went on into the padding could grow there without bound
                lane = starts.index(index)
                state = torch.cat([state[:, :lane], state[:, lane:].detach()], 1)
            state = F.prelu(torch.addcmul(step, attenuation, state).flatten(1), slope).view_as(state)
            states.append(state)
    return torch.stack(states)


def _share_scans(blocks: Sequence[Tensor]) -> list[list[int]]:
    """The indices of the steps×N×lanes×C blocks that go through each scan, longest first."""
    scans: list[list[int]] = []
    steps = padded = useful = 0
    for index in sorted(range(len(blocks)), key=lambda index: -len(blocks[index])):
        length, _, lanes, _ = blocks[index].shape
        padded, useful = padded + steps * lanes, useful + length * lanes
        if not scans or padded > _MAX_WASTE * useful:
            scans.append([])
            steps, padded, useful = length, length * lanes, length * lanes
        scans[-1].append(index)
    return scans


def _pad(block: Tensor, steps: int) -> Tensor:
    """Zeros go in front, where they leave the state exactly zero whatever the weights."""
    return block if len(block) == steps else F.pad(block, (0, 0, 0, 0, 0, 0, steps - len(block), 0))


def translate(maps: Sequence[Tensor], attenuation: Tensor, slope: Tensor) -> list[Tensor]:
    """Run each N×H×W×C map left, right, up and down, in every branch. Gives N×H×W×branches×4C for each.

    `attenuation` is maps×4×branches×C. `slope` is maps×branches×C, as the directions share it.
    """
    blocks = [direction.to_lanes(x) for x in maps for direction in _DIRECTIONS]
    attenuation, ways = attenuation.flatten(0, 1), len(_DIRECTIONS)
    results = {}
    for indices in _share_scans(blocks):
        steps, widths = len(blocks[indices[0]]), [blocks[index].shape[2] for index in indices]
        x = torch.cat([_pad(blocks[index], steps) for index in indices], 2)
        owners = [index for index, width in zip(indices, widths, strict=True) for _ in range(width)]
        lane_block, lane_map = (torch.tensor([i // n for i in owners], device=x.device) for n in (1, ways))
        weights = attenuation.index_select(0, lane_block), slope.index_select(0, lane_map)
        states = _scan(x.unsqueeze(3), *weights, [steps - len(blocks[index]) for index in owners])
        for index, part in zip(indices, states.split(widths, 2), strict=True):
            results[index] = _DIRECTIONS[index % ways].to_map(part[steps - len(blocks[index]) :])
    return [torch.cat([results[i + way] for way in range(ways)], 4) for i in range(0, len(blocks), ways)]
