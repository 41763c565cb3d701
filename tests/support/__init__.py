"""Independent truth and random inputs for the tests."""
