"""Traces: Dynamo hands over a graph of the model's calls, and a graph of the whole step runs in its place."""
