"""Compaction logic without I/O: messages, views, budgets, legal cuts, checkpoints and plans."""
