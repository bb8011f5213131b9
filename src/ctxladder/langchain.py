"""For LangChain: `create_agent(model, tools, middleware=[LadderMiddleware()])`."""

from ctxladder.hosts.extras import require_extra

with require_extra("langchain"):
    from ctxladder.hosts.frameworks.langchain.middleware import LadderMiddleware

__all__ = ["LadderMiddleware"]
