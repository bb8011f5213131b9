"""A capability for Pydantic AI's agents."""
