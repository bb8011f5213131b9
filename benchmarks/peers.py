"""Other compactors, called through their own hooks. Each triggers at 80% of the window.

Their other settings are the defaults. Each yields its requests in the scorer's format.
"""

import logging
from functools import partial
from itertools import chain, pairwise

from cliffcompaction.config import Config
from cliffcompaction.dialects import openai_chat
from cliffcompaction.engine import Engine
from common import list_reply_indexes
from langchain.agents.middleware import ClearToolUsesEdit, SummarizationMiddleware
from langchain_core.language_models import SimpleChatModel
from langchain_core.messages import convert_to_messages
from langchain_core.messages.utils import count_tokens_approximately
from scripted_notes import STOCK_SUMMARY_TOKENS

from ctxladder.core.tokens import estimate_tokens
from ctxladder.replay.baselines import TRIGGER_FRACTION, DshStockPolicy, generate_stub_summary
from ctxladder.replay.recording import read_recording

MAX_LINE_LENGTH = 400  # characters


def sample_lines(text):
    """Return evenly spaced lines of `text`: a stub summary, which does not measure quality."""
    lines = [line[:MAX_LINE_LENGTH] for line in text.splitlines() if line.strip()]
    stride = estimate_tokens("\n".join(lines)) // STOCK_SUMMARY_TOKENS + 1
    return "\n".join(lines[::stride])


class SamplingModel(SimpleChatModel):
    calls: list

    @property
    def _llm_type(self):
        return "scripted"

    def _call(self, messages, *_, **__):
        text = sample_lines("\n".join(message.text for message in messages))
        prompt = [{"role": "user", "content": message.text} for message in messages]
        self.calls.append({"messages": prompt, "output_tokens": estimate_tokens(text)})
        return text


def make_agent_request(step, messages):
    return {"step": step, "purpose": "agent", "messages": messages}


def run_langchain_summarization(messages, window):
    """The system prompt is not part of an agent's state."""
    model, converted = SamplingModel(calls=[]), convert_to_messages(messages)
    middleware = SummarizationMiddleware(model, trigger=("tokens", int(window * TRIGGER_FRACTION)))
    originals, state = dict(zip(map(id, converted), messages, strict=True)), []
    for previous_step, step in pairwise([1, *list_reply_indexes(messages)]):
        state += converted[previous_step:step]
        if update := middleware.before_model({"messages": state}, None):
            state = update["messages"][1:]  # the first element clears the state
        while model.calls:
            yield {"step": step, "purpose": "summary", **model.calls.pop(0)}
        retained = (originals.get(id(m)) or {"role": "user", "content": m.text} for m in state)
        yield make_agent_request(step, [messages[0], *retained])


def run_langchain_context_editing(messages, window):
    edit = ClearToolUsesEdit(trigger=int(window * TRIGGER_FRACTION))
    converted = convert_to_messages(messages)
    for step in list_reply_indexes(messages):
        edited = converted[1:step]
        edit.apply(edited, count_tokens=count_tokens_approximately)
        retained = (
            raw if edited_message is original_message else raw | {"content": edited_message.content}
            for raw, original_message, edited_message in zip(
                messages[1:], converted[1:], edited, strict=False
            )
        )
        yield make_agent_request(step, [messages[0], *retained])


def run_cliffcompaction(messages, window):
    logging.getLogger("cliffcompaction").disabled = True
    engine = Engine(Config(threshold_tokens=int(window * TRIGGER_FRACTION)))
    for step in list_reply_indexes(messages):
        prepared = engine.prepare({"messages": messages[:step]}, openai_chat.DIALECT)
        yield make_agent_request(step, prepared.outgoing_body()["messages"])


def run_dsh_stock(messages, window):
    """Simulate dsh's stock policy, without running dsh."""
    summarize = partial(generate_stub_summary, STOCK_SUMMARY_TOKENS)
    steps = DshStockPolicy.from_window(window).run_steps(
        read_recording({"messages": messages}), summarize
    )
    return chain.from_iterable(steps)
