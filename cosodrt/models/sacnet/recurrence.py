"""SAC-Net's recurrent translation: hₜ = PReLU(a·hₜ₋₁ + xₜ) along every row and column, in both directions.

One step is too little work to fill a GPU, so the time depends on the number of steps. All rows and columns of all
feature maps therefore run side by side in one loop, which is called a scan. Each row or column is one lane of the scan,
and the scan takes as many steps as its longest lane has cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cosodrt.passes.conventions import RECURRENCE_DOMAIN

_MAX_WASTE = 2
"""Lanes share a scan as long as padding at most doubles its work. For a square pyramid, padding adds 41 %."""


class _Direction(NamedTuple):
    """One of the four directions in which the recurrence runs over an N×H×W×C map."""

    along: int  # This is the axis that the recurrence runs along.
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
    """Run the recurrence on all lanes at once.

    Args:
        x: The steps×N×lanes×1×C inputs.
        attenuation: The lanes×branches×C factors on the previous state.
        slope: The lanes×branches×C slopes of the PReLU.
        starts: The step at which each lane's padding ends, in rising order.

    Returns:
        The steps×N×lanes×branches×C states.
    """
    state = attenuation.new_zeros(x.shape[1], *attenuation.shape)
    if torch.onnx.is_in_onnx_export():
        shape = (x.shape[0], *state.shape)
        arguments = (state, x, attenuation, slope)
        return torch.onnx.ops.symbolic(f"{RECURRENCE_DOMAIN}::Attenuate", arguments, dtype=x.dtype, shape=shape)
    states, slope = [], slope.flatten()
    # The state sums many steps, so it must keep the weights' precision under autocast.
    with torch.autocast(x.device.type, enabled=False):
        # With x[index] in place of unbind, each step's gradient would be as large as all of x.
        for index, step in enumerate(x.unbind()):
            if index in starts:  # The gradient is cut here, because in a lane's padding it could grow without bound.
                lane = starts.index(index)
                state = torch.cat([state[:, :lane], state[:, lane:].detach()], 1)
            state = F.prelu(torch.addcmul(step, attenuation, state).flatten(1), slope).view_as(state)
            states.append(state)
    return torch.stack(states)


def _share_scans(blocks: Sequence[Tensor]) -> list[list[int]]:
    """Divide steps×N×lanes×C blocks among scans, and return the indices of each scan's blocks, longest first."""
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
    """Pad a block to this many steps. The zeros go in front, where they leave the state at zero for any weights."""
    return block if len(block) == steps else F.pad(block, (0, 0, 0, 0, 0, 0, steps - len(block), 0))


def translate(maps: Sequence[Tensor], attenuation: Tensor, slope: Tensor) -> list[Tensor]:
    """Run the recurrence left, right, up and down over each feature map, in every branch.

    Args:
        maps: The N×H×W×C feature maps, which may differ in height and width.
        attenuation: The maps×4×branches×C factors on the previous state.
        slope: The maps×branches×C slopes of the PReLU, which the four directions share.

    Returns:
        An N×H×W×branches×4C tensor for each map.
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
