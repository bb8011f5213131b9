"""The extension points of the proxy, for a program that embeds it."""

from collections.abc import Callable

from ctxladder.api.host import Summarizer
from ctxladder.formats.json_values import Json
from ctxladder.hosts.proxy.conversations import CompletedStep
from ctxladder.hosts.proxy.upstream import RequestTemplate


class ProxyHooks:
    """Called on worker threads during each step. These defaults change nothing."""

    def choose_window(self, model: str, listed_tokens: int, template: RequestTemplate) -> int:
        """Return the window for a request, or 0 for the model table's.

        `listed_tokens` is the upstream's value, or 0. The `window` setting bypasses this method.
        """
        return listed_tokens

    def wrap_summarizer(self, summarizer: Summarizer) -> Summarizer:
        """Return the summarizer that the step uses."""
        return summarizer

    def observe_step(self, step: CompletedStep) -> Callable[[Json], None] | None:
        """Return a callback for the response's usage object. A stream may call it repeatedly."""
        return None
