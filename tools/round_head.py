"""Halve a trained head's file for the package, by rounding its weight matrices to FP16.

    python tools/round_head.py head.safetensors cosodrt/models/heads/group_head.safetensors

Put the hash that this prints into the model's `head_sha256`, and then run tools/make_template.py.
"""

import json
from pathlib import Path

import typer
from safetensors.torch import load_file, save_file

from cosodrt.io.files import sha256
from cosodrt.io.tensor_files import safetensors_header
from cosodrt.models import integrity
from cosodrt.models.coeg_dino.weights import head_from_state


def main(trained: Path, rounded: Path, average_with: Path | None = None) -> None:
    """Write the weights in TRAINED to ROUNDED, with the record of their training.

    With --average-with, they are first averaged with the weights from which their fine-tuning started, which keeps
    more of what those knew (Wortsman et al., WiSE-FT, CVPR 2022).
    """
    record = json.loads(safetensors_header(trained)["__metadata__"][integrity.RECORD])
    del record[integrity.CHECKSUM]  # An included head is checked against the hash of its whole file.
    state = load_file(trained)
    if average_with:
        record["averaged_with"], start = sha256(average_with), head_from_state(load_file(average_with), average_with)
        for name, other in start.state_dict().items():
            if other.ndim:  # The scalars are counters, and the token stride.
                state[name] = (state[name] + other.float()) / 2
    tensors = {name: one.half() if one.ndim > 1 else one for name, one in state.items()}
    save_file(tensors, rounded, {integrity.RECORD: json.dumps(record)})
    print(sha256(rounded))


if __name__ == "__main__":
    typer.run(main)
