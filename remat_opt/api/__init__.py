"""The entry points `build_model` and `solve`."""
