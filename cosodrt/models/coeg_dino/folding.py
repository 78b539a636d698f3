"""Folding constants into the weights of `coeg-dino`. This uses NumPy, so that a first run needs no PyTorch."""

import numpy as np

from cosodrt.images import Size
from cosodrt.io.tensor_files import Arrays

WIDTH, PATCH, HEADS, DEPTH = 384, 14, 6, 12
MIN_TOKEN_STRIDE, MAX_TOKEN_STRIDE = 8, 32
_TRAINED_GRID = 37
_CUBIC = -0.75  # This is the parameter of Keys' cubic kernel that PyTorch, and so DINOv2, uses.
_BATCH_NORM_EPSILON = 1e-5


def token_grid(size: Size, stride: int) -> Size:
    """Return the number of rows and columns of patch tokens, if each stands for `stride` pixels of an image's side."""
    return max(2, size[0] // stride), max(2, size[1] // stride)


def _bicubic_matrix(old: int, new: int) -> np.ndarray:
    """Return the new×old matrix of a bicubic resize that repeats the border, and does not antialias."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    cells = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance = np.abs(centres - cells)
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
    far = _CUBIC * (distance - 1) * (distance - 2) ** 2
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], cells.clip(0, old - 1)), np.where(distance <= 1, near, far))
    return matrix


def _resized_positions(positions: np.ndarray, grid: Size) -> np.ndarray:
    """Resize the 1×T×C position embeddings of the patches from the grid that they were trained on."""
    planes = positions[0].T.reshape(positions.shape[2], _TRAINED_GRID, _TRAINED_GRID)
    rows, columns = (_bicubic_matrix(_TRAINED_GRID, cells) for cells in grid)
    return (rows @ planes @ columns.T).reshape(len(planes), -1).T[None].astype(np.float32, order="C")


def fold_published(published: Arrays, grid: Size) -> Arrays:
    """Return the hub's FP32 weights as a state of `DinoV2`, for this grid of tokens.

    Layer scales, the attention's scale and the class token are folded into their neighbours. Scaling
    the queries before their product with the keys also keeps that product far from FP16's limit.
    """
    state: Arrays = {}

    def take(ours: str, theirs: str, gain: np.ndarray | None = None) -> None:
        weight, bias = published[f"{theirs}.weight"], published[f"{theirs}.bias"]
        state[f"{ours}.weight"] = weight if gain is None else weight * gain[:, None]
        state[f"{ours}.bias"] = bias if gain is None else bias * gain

    take("patches", "embeddings.patch_embeddings.projection")
    take("norm", "layernorm")
    for index in range(DEPTH):
        ours, theirs = f"blocks.{index}", f"encoder.layer.{index}"
        take(f"{ours}.norm1", f"{theirs}.norm1")
        for part in ("weight", "bias"):
            query, key, value = (
                published[f"{theirs}.attention.attention.{name}.{part}"] for name in ("query", "key", "value")
            )
            state[f"{ours}.qkv.{part}"] = np.concatenate([query * (WIDTH // HEADS) ** -0.5, key, value])
        take(f"{ours}.mix", f"{theirs}.attention.output.dense", published[f"{theirs}.layer_scale1.lambda1"])
        take(f"{ours}.norm2", f"{theirs}.norm2")
        take(f"{ours}.fc1", f"{theirs}.mlp.fc1")
        take(f"{ours}.fc2", f"{theirs}.mlp.fc2", published[f"{theirs}.layer_scale2.lambda1"])

    positions = published["embeddings.position_embeddings"]
    patches = _resized_positions(positions[:, 1:], grid)
    state["positions"] = np.concatenate([positions[:, :1] + published["embeddings.cls_token"], patches], 1)
    return state


def _fold_batch_norms(head: Arrays) -> Arrays:
    """Return the weight and bias of each `conv_block` as a single convolution, which is how a graph holds it."""
    folded = {}
    for block in (name.removesuffix(".1.running_var") for name in head if name.endswith(".1.running_var")):
        gain = head[f"{block}.1.weight"] / np.sqrt(head[f"{block}.1.running_var"] + _BATCH_NORM_EPSILON)
        folded[f"{block}.weight"] = head[f"{block}.0.weight"] * gain[:, None, None, None]
        folded[f"{block}.bias"] = head[f"{block}.1.bias"] - head[f"{block}.1.running_mean"] * gain
    return folded


def graph_weights(published: Arrays, head: Arrays, size: Size) -> Arrays:
    """Return the weights that the exported graphs may hold, from the tensors of the backbone's and the head's files."""
    grid = token_grid(size, int(head["token_stride"]))
    parts = {"backbone": fold_published(published, grid), "head": head | _fold_batch_norms(head)}
    return {f"{part}.{name}": array for part, state in parts.items() for name, array in state.items()}
