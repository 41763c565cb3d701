"""The tape executor."""
