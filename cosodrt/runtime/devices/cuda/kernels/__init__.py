"""CUDA C sources, which NVRTC compiles at run time, and the code that launches them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

MAX_NODES = 512
TILE = 16
COLOUR_UNIT = 1024
THREADS = 256
WARP = 32
TABLE_ROWS = 32
PCA_TILE, PCA_STEPS, PCA_TERMS = 32, 10, 7
OPTIONS = ("--std=c++17",)


class Program(NamedTuple):
    """A file of CUDA C, with the constants and headers that are put in front of it."""

    file: str
    constants: tuple[tuple[str, int], ...] = ()
    headers: tuple[str, ...] = ()

    def source(self) -> str:
        defines = "".join(f"#define {name} {value}\n" for name, value in self.constants)
        text = "".join((Path(__file__).parent / file).read_text("utf-8") for file in (*self.headers, self.file))
        # CuPy writes the source to a file in the locale's encoding.
        return defines + text.encode("ascii", "replace").decode()


RESIZE = Program("resize.cu", (("TABLE_ROWS", TABLE_ROWS),))
TENSORS = Program("tensors.cu", (), ("sums.cuh",))
SUPERPIXELS = Program("superpixels.cu", (("MAX_NODES", MAX_NODES), ("TILE", TILE), ("COLOUR_UNIT", COLOUR_UNIT)))
RANKING = Program("ranking.cu", (("MAX_NODES", MAX_NODES),), ("sums.cuh",))
LATTICES = {dimensions: Program("lattice.cu", (("DIMENSIONS", dimensions),)) for dimensions in (2, 5)}


def _program_on_tiles(file: str, width: int, *constants: tuple[str, int]) -> Program:
    """The length of the descriptors is compiled in, so that they fit in registers."""
    shape = ("WIDTH", width), ("THREADS", THREADS), ("TILE", PCA_TILE)
    return Program(file, (*shape, *constants), ("sums.cuh", "tiles.cuh"))


def pca_program(width: int) -> Program:
    """Return the PCA's kernels for descriptors of one length."""
    return _program_on_tiles("pca.cu", width, ("STEPS", PCA_STEPS), ("TERMS", PCA_TERMS))


def parts_program(width: int, parts: int) -> Program:
    """Return the kernels that find the commonest of so many parts, for descriptors of one length."""
    return _program_on_tiles("parts.cu", width, ("PARTS", parts))


PROGRAMS = (RESIZE, TENSORS, pca_program(480), parts_program(480, 16), SUPERPIXELS, RANKING, *LATTICES.values())

Kernel = Callable[[tuple[int, ...], tuple[int, ...], tuple[Any, ...]], None]
"""Takes the grid, the block and the arguments, as CuPy's kernels do."""


def blocks(work: int, threads: int = THREADS) -> int:
    """Return how many blocks of `threads` it takes to cover `work` items."""
    return -(-work // threads)
