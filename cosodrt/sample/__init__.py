"""A sample group: one cup in five scenes. See CREDITS.md."""

from pathlib import Path

IMAGES = Path(__file__).parent / "cups"
MASKS = Path(__file__).parent / "masks"
