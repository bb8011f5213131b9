"""Replay recorded conversations through the engine, and compare the cost of compaction policies.

- `recording` parses a conversation, and `replayer` sends it through a session step by step.
- `usage` corrects a recording's token estimates with the usage in its log.
- `baselines` implements the policies that do not use the engine.
- `metrics` measures the cost and retention of a policy's requests.
- `config` resolves each conversation's model, window and prices.
- `comparison` runs every policy on every conversation.
- `report` formats the result as text and JSON, and `page` renders it as HTML.
"""
