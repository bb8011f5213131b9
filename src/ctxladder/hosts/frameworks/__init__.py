"""Adapters for agent frameworks. They edit each request, and never the agent's history."""
