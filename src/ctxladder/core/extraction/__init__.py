"""The parts of a checkpoint that code extracts from the log, without a model.

`state` reads each message once, and passes it to `instructions`, `user_messages`, `working_set`
and `statements`. `actions` parses tool calls and their results.
"""
