"""For Pydantic AI: `Agent(model, capabilities=[LadderCapability()])`."""

from ctxladder.hosts.extras import require_extra

with require_extra("pydantic-ai"):
    from ctxladder.hosts.frameworks.pydantic_ai.capability import LadderCapability

__all__ = ["LadderCapability"]
