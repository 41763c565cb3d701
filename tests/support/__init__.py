"""The independent truth that tests compare with, and what they share."""

from pathlib import Path

SUPPORT = Path(__file__).parent
RELEASED = SUPPORT.parent / "released"  # files that a release saved
