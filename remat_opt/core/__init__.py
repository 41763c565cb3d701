"""The data: graphs, problems, schedules, bounds and results."""
