"""One step of one session: runs the pure planner against the archive, a model and the clock."""
