"""The real coding agents, offline, against a scripted provider."""
