"""The parts of `tools/gpu-check`. Running it needs only the standard library, so it starts on a bare machine."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
