"""Running a plan: one table of slots, one interpreter and one pager, for a tape and for a trace alike."""
