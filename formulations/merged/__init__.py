"""The parts of the adaptive models, whose stages run from point to point."""
