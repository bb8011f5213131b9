"""Builds summary requests, and validates and parses their responses."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ctxladder.core.budget import Budget, compute_summary_budget
from ctxladder.core.errors import SummaryError
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import MESSAGE_OVERHEAD_TOKENS
from ctxladder.core.notes import get_last_number
from ctxladder.core.settings import Settings
from ctxladder.core.terms import extract_query_terms
from ctxladder.core.text import replace_lone_surrogates, strip_control_characters
from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Context, SummaryNote, Tier, View

_INLINE_REASONING = re.compile(r"\A(?:\s*<think>.*?(?:</think>|\Z)|.*?</think>)", re.DOTALL)
_TOOL_CALL_MARKUP = re.compile(
    r"\A\s*\{\s*\"(?:name|tool|function)"
    r"|^[ \t]*(?:<[^<>\n]{0,12}(?:tool.?call|function.?call|invoke)|\[TOOL_CALLS\])",
    re.IGNORECASE | re.MULTILINE,
)
_BULLET = re.compile(r"(?:[-*•]|\d+[.)])\s+")
_LABEL = re.compile(r"[#*\s]*\w[\w ]{0,24}\**[:：]\**\s*\S")
# A model that is told to write in the conversation's language may translate the labels too.
_LABELS_BY_KIND = {
    "goal": "goal|目标|objetivo|objectif|ziel|obiettivo|цель|目標|목표",
    "progress": "progress|进展|progreso|progresso|progrès|progression|fortschritt"
    "|прогресс|進捗|진행",
    "next": "next|next step|next steps|下一步|siguiente|siguiente paso|próximo|próximo passo"
    "|suivant|prochaine étape|nächster schritt|prossimo passo|далее|следующий шаг"
    "|次のステップ|다음",
    "drop": "drop|删除|eliminar|descartar|supprimer|streichen|entfernen|elimina|удалить|削除|삭제",
    "rule": "rule|rules|规则|regla|regra|règle|regel|regola|правило|ルール|규칙",
    "decision": "decision|decisions|决定|decisión|decisão|décision|entscheidung|decisione|решение"
    "|決定|결정",
    "open": "open|open items|待办|pendiente|pendente|ouvert|offen|aperto|открыто|未解決|미해결",
    "fact": "fact|facts|事实|hecho|fato|fait|fakt|fatto|факт|事実|사실",
}
_KINDS_BY_LABEL = {
    label: kind for kind, labels in _LABELS_BY_KIND.items() for label in labels.split("|")
}
# A label, with any markup, number or source that a model copies from the checkpoint's format.
_ITEM_LABEL = re.compile(
    rf"(?:[-*•#\s]|\d+[.)]|\[\d+\])*+({'|'.join(_KINDS_BY_LABEL)})"
    r"(?: ?\([^()]{0,40}\))?\**(?: ?[:：]\**\s*|\Z)",
    re.IGNORECASE,
)
_EMPTY_ITEM = re.compile(r"\W*(?:none|nothing|n/a|无|没有)?\W*", re.IGNORECASE)
_NUMBER_LIST = re.compile(r"(?:[\[\]\s,;，、.–-]|\d|and\b)*")
_NOTE_KINDS = ("rule", "decision", "open")
# These may name a file or a symbol that does not exist yet.
_PROSPECTIVE_KINDS = ("goal", "next", "open")
_CHAT_OPENING = re.compile(
    r"(?:sure|ok(?:ay)?|certainly|of course|great|sorry|thanks?|yes|no|done|now|here|let|i"
    r"|(?:assistant|user)(?=:))\b|好的|当然|抱歉|没问题|我[来将会先们]|让我",
    re.IGNORECASE,
)
_SUMMARY_KEYWORD = re.compile(r"\bsummary\b|\bnotes\b|摘要|总结|笔记", re.IGNORECASE)
_CHAT_MARKER = re.compile(r"\b(?:I|[Yy]our?|[Ll]et me|[Ll]et's)\b|[你您“「]|```|[?？]\s*\Z")
_CITATION = re.compile(
    r"(?<![\w./-])[\w./-]*\w\w\.[a-z][a-z0-9]{0,4}\b(?!\.\w)"  # a file name or a host
    r"|(?<![\w/])\.?/[\w.-]+/[\w./-]*\w"  # an absolute path, or one that starts with ./
    r"|\b\w*(?:[a-z0-9]_[a-z]|[A-Z]_[A-Z]|[a-z]{2}[A-Z][a-z])\w*"  # a symbol
    r"|\b(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,}\b",  # a hash
    re.ASCII,
)
MAX_DROP_RANGE_LENGTH = 50
MAX_LINE_CHARACTERS = 1000  # a longer line is split into sentences
_SENTENCE = re.compile(
    rf"\S.{{0,{MAX_LINE_CHARACTERS}}}?(?:[.!?](?= )|[。！？]|$)"
    rf"|\S.{{0,{MAX_LINE_CHARACTERS}}}(?= )|\S{{1,{MAX_LINE_CHARACTERS}}}"
)

# Returns all the texts that a summary may cite, newest first.
SourceTextLoader = Callable[[], Iterable[str]]


@dataclass(frozen=True)
class SummaryRequest:
    """A request for a summary: send `view` up to index `cut`, followed by `instruction`.

    Attributes:
        span_tokens: The size of the messages to summarize.
        budget_tokens: The summary's token budget.
        headroom_tokens: The tokens that remain in the window beyond that budget, for thinking.
        focus: What the caller asked this summary to keep. It is part of `instruction`.
    """

    view: View
    cut: int
    span_tokens: int
    budget_tokens: int
    headroom_tokens: int
    instruction: str
    focus: str = ""

    @property
    def start(self) -> int:
        """The index of the first message to summarize."""
        return self.view.cut


@dataclass(frozen=True)
class SummaryResponse:
    """A summarizer's response. `is_truncated` is whether it reached the output limit."""

    text: str
    is_truncated: bool = False
    has_tool_call: bool = False


def build_summary_request(
    context: Context,
    cut: int,
    budget: Budget,
    settings: Settings,
    formatter: PromptFormatter,
    focus: str = "",
) -> SummaryRequest | None:
    """Return a request to summarize the visible messages before `cut`.

    Return None if the span is too small to justify a call, or too large to fit in one.
    """
    span_tokens = context.count_tokens_before(cut)
    budget_tokens = compute_summary_budget(span_tokens, budget, settings)
    has_checkpoint = context.view.checkpoint is not None
    instruction = formatter.format_phrase(
        "summary_request",
        span=formatter.format_phrase("span_after_checkpoint" if has_checkpoint else "span_all"),
        older=formatter.format_phrase("older") if has_checkpoint else "",
        # A response that reaches the output limit loses its last facts, so request less.
        words=int(budget_tokens * 0.42),
        characters=int(budget_tokens * 0.9),
    )
    for text in filter(None, (settings.summary_instructions.strip(), focus.strip())):
        instruction += "\n\n" + formatter.format_phrase("summary_focus", text=text)
    request_tokens = (
        context.checkpoint_tokens
        + span_tokens
        + estimate_tokens(instruction)
        + MESSAGE_OVERHEAD_TOKENS
    )
    headroom_tokens = budget.summary_available_tokens - request_tokens - budget_tokens
    if span_tokens < max(settings.min_compaction_tokens, 2 * budget_tokens) or headroom_tokens < 0:
        return None
    return SummaryRequest(
        context.view, cut, span_tokens, budget_tokens, headroom_tokens, instruction, focus
    )


def parse_summary(
    response: SummaryResponse, request: SummaryRequest, load_sources: SourceTextLoader
) -> Tier:
    """Validate `response` and return it as the tier for `request`.

    A line that cites a path, symbol or hash absent from `load_sources()` goes to the tier's
    `rejected_lines`. A truncated response in the requested format loses only its last line.

    Raises:
        SummaryError: If the response is a tool call, truncated, empty, no smaller than its span,
            a continuation of the chat or off topic, or if every line is rejected.
    """
    text = _INLINE_REASONING.sub(
        "", strip_control_characters(replace_lone_surrogates(response.text))
    ).strip()
    if response.has_tool_call or _TOOL_CALL_MARKUP.search(text):
        raise SummaryError("the model called a tool")
    lines = split_tier_lines(text)
    items = _parse_items(lines[:-1] if response.is_truncated else lines)
    has_format = len({kind for kind, _ in items} - {""}) >= 2
    if response.is_truncated and not (has_format and any(kind == "fact" for kind, _ in items)):
        raise SummaryError("the reply was cut off")
    if not text:
        raise SummaryError("the reply was empty, or only reasoning")
    if estimate_tokens(text) >= request.span_tokens:
        raise SummaryError("the reply was no smaller than what it summarised")
    is_echo = request.instruction[:60] in text or (
        sum(len(line) > 30 and line in request.instruction for line in lines) >= 3
    )
    if is_echo or (not has_format and _is_chat_continuation(text, lines)):
        raise SummaryError("the model carried on with the conversation")
    citations = {
        (kind, line): _extract_citations(line)
        for kind, line in items
        if kind not in (*_PROSPECTIVE_KINDS, "drop")
    }
    unknown_citations = _find_unmentioned_terms(set().union(*citations.values()), load_sources)
    rejected_items = [item for item in citations if unknown_citations.intersection(citations[item])]
    accepted_items = [item for item in items if item not in rejected_items]
    if not accepted_items:
        raise SummaryError("every line cited something that the conversation never mentions")
    if not has_format and _is_off_topic(text, lines, load_sources):
        raise SummaryError("the reply was neither notes nor about the conversation")
    return _build_tier(request, accepted_items, tuple(line for _, line in rejected_items))


def _parse_items(lines: Sequence[str]) -> list[tuple[str, str]]:
    """Return the distinct (kind, text) pairs of `lines`. The kind is "" for an unlabelled line.

    A label on a line of its own applies to the unlabelled lines that follow it.
    """
    items, heading_kind, heading = [], "", ""
    for line in lines:
        if label := _ITEM_LABEL.match(line):
            kind, name, text = (
                _KINDS_BY_LABEL.get(label[1].lower(), ""),
                label[1],
                line[label.end() :],
            )
            heading_kind, heading = ("", "") if text else (kind, name)
        else:
            bullet = _BULLET.match(line)
            kind, name, text = heading_kind, heading, line[bullet.end() if bullet else 0 :]
        if not _EMPTY_ITEM.fullmatch(text):
            is_status = kind in ("goal", "progress", "next")
            items.append((kind, f"{name}: {text}" if is_status else text))
    return list(dict.fromkeys(items))


def _build_tier(
    request: SummaryRequest, items: Sequence[tuple[str, str]], rejected_lines: tuple[str, ...]
) -> Tier:
    """Return the tier of `items`. Notes and facts continue the numbering of earlier tiers."""
    number = get_last_number(request.view.tiers)
    notes, lines = [], []
    for kind, text in items:
        if kind in _NOTE_KINDS:
            notes.append(SummaryNote(number := number + 1, kind, text))
        elif kind in ("fact", ""):
            lines.append(f"[{(number := number + 1)}] {text}")
    return Tier(
        request.start,
        request.cut,
        tuple(lines),
        " ".join(text for kind, text in items if kind == "next"),
        seen_message_count=request.cut,
        rejected_lines=rejected_lines,
        notes=tuple(notes),
        status=tuple(text for kind, text in items if kind in ("goal", "progress")),
        dropped_numbers=tuple(
            dropped for kind, text in items if kind == "drop" for dropped in _parse_numbers(text)
        ),
        last_number=number,
    )


def _parse_numbers(text: str) -> list[int]:
    """Return the numbers and ranges in a `drop` line, but none from a reason in parentheses."""
    match = _NUMBER_LIST.match(re.sub(r"[(（][^()（）]*[)）]", "", text))
    ranges = re.findall(r"(\d{1,9})(?:\]?[-–]\[?(\d{1,9}))?", match[0] if match else "")
    return [
        number
        for first, last in ranges
        for number in range(int(first), int(last or first) + 1)[:MAX_DROP_RANGE_LENGTH]
    ]


def split_tier_lines(text: str) -> list[str]:
    """Return the non-empty lines of `text` without code fences, splitting overlong lines."""
    lines: list[str] = []
    for line in map(str.strip, text.splitlines()):
        if len(line) > MAX_LINE_CHARACTERS:
            lines += _SENTENCE.findall(line)
        elif line and not line.startswith("```"):
            lines.append(line)
    return lines


def _is_chat_continuation(text: str, lines: Sequence[str]) -> bool:
    """Return whether `text` reads as the next chat message instead of a summary.

    A summary normally has labels or bullets. Plain prose is accepted unless it addresses someone.
    """
    if sum(bool(_LABEL.match(line)) for line in lines[:4]) >= 2:
        return False
    if _CHAT_OPENING.match(text):
        return not _SUMMARY_KEYWORD.search(lines[0] if lines else "")
    return _count_list_items(lines) * 2 <= len(lines) and bool(_CHAT_MARKER.search(text))


def _is_off_topic(text: str, lines: Sequence[str], load_sources: SourceTextLoader) -> bool:
    """Return whether `text` is probably an error message or a refusal.

    Such text lacks a summary's structure, and is very short or shares few terms with the sources.
    """
    if _SUMMARY_KEYWORD.search(text) or _count_list_items(lines) >= 2:
        return False
    terms = set(extract_query_terms(text[:2000]))
    is_too_short = len(terms) < 6 and not _BULLET.match(text)
    return is_too_short or len(_find_unmentioned_terms(terms, load_sources)) > 0.7 * len(terms)


def _count_list_items(lines: Sequence[str]) -> int:
    """Return how many of `lines` start with a bullet or a label."""
    return sum(bool(_BULLET.match(line) or _LABEL.match(line)) for line in lines)


def _extract_citations(line: str) -> list[str]:
    """Return the file names, path segments, symbols and hashes in `line`, in lowercase.

    Paths are split, because a summary may join segments that the conversation mentions separately.
    """
    return [
        segment
        for citation in _CITATION.findall(line)
        for segment in citation.lower().split("/")
        if segment.strip(".")
    ]


def _find_unmentioned_terms(terms: set[str], load_sources: SourceTextLoader) -> set[str]:
    """Return the lowercase `terms` that occur in none of the source texts."""
    for text in load_sources() if terms else ():
        lowercase_text = text.lower()
        terms = {term for term in terms if term not in lowercase_text}
        if not terms:
            break
    return terms
