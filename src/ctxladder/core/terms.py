"""Extraction of search terms from passages and queries.

A word is a run of letters, digits and underscores. Its terms are the word and its identifier parts,
each with case and accents folded and reduced to its English stem. Scripts that are written without
spaces are split into characters and bigrams.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from operator import add, itemgetter

import Stemmer

_IDEOGRAPHS, _SYLLABLES = r"\u3400-\u9fff\U00020000-\U000323af", r"\uac00-\ud7af"
_UNSPACED_RUN = re.compile(rf"[\u0e01-\u0e5b\u3005\u3041-\u30fa\u30fc{_IDEOGRAPHS}{_SYLLABLES}]+")
_is_han, _is_hangul = re.compile(f"[{_IDEOGRAPHS}]").match, re.compile(f"[{_SYLLABLES}]").match
_ADJACENT_WORDS = re.compile(r"\b([a-z]{2,12})[ -](?=([a-z]{2,12})\b)")
_WORD = re.compile(r"[\w\u0300-\u036f\u0900-\u0dff]+")
_ASCII_SEPARATORS = {code: " " for code in range(128) if not _WORD.match(chr(code))}
_LATIN_ACCENTS = re.compile(r"(?<=[a-z])[\u0300-\u036f]+")
_is_identifier = re.compile(r"_|[a-z0-9][A-Z]|[A-Z]{2}[a-z]").search
_match_numbered_word = re.compile(r"([A-Za-z]{3,})(\d+)").fullmatch
_IDENTIFIER_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+\d*|\d+")
_ASCII_WORD = re.compile(r"\w+", re.ASCII)
_is_hex_hash = re.compile(r"[0-9a-f]{8,}").fullmatch
SHORT_HASH_LENGTH = 7

_STOP_WORDS = frozenset(
    """a about after again all also am an and any anything are aren as at be because been before
    being between both but by can could couldn d did didn do does doesn doing don during each
    earlier ever few for from get got had hadn has hasn have haven having he her here hers herself
    him himself his how i if in into is isn it its itself just kind let ll m many may me mention
    mentioned might more most much must my myself no nor not now of on once only or other our ours
    please re recall remember remind s said same say shall she should so some something such t tell
    than that the their theirs them then there these they this those through to told too until us
    ve very was wasn we were weren what when where which while who whom whose why will with would
    wouldn you your yours yourself
    什么 怎么 哪些 哪个 哪里 多少 我们 你们 他们 这个 那个 一个 一下 可以 是否 还是 之前 记得 知道
    告诉 请问 对吗 没有 不是 现在 曾经 提到 说过 咱们 帮我 来着 哪儿 当时 刚才 那边 时候
    什麼 怎麼 哪個 哪裡 我們 這個 那個 記得 告訴 請問
    です ます した して くだ ださ さい ので とは 세요 니다
    무엇 뭐였 뭐야 어디 해줘 해주 주세""".split()
)
# A message that has only these words and stop words contains no request.
_ACKNOWLEDGEMENT_WORDS = frozenset(
    """ahead alright carry continue cool correct done fine go going good great hello hey hi keep
    lgtm look looks next nice nope ok okay perfect proceed resume retry right sounds step sure thank
    thanks try works y yeah yep yes""".split()
)
_CJK_ACKNOWLEDGEMENTS = re.compile(
    "继续|接着|往下|下一步|然后|没问题|明白|谢谢|收到|同意|开始|可以|就这样|はい|続けて|続き|お願い|します"
    "|ください|ありがとう|계속|진행|좋아|감사|합니다|해줘|해주세요|[好的是对行嗯吧请呢啊了做说写네예응요]|\\W"
)
_FUNCTION_CHARACTERS = frozenset(
    "的了着过是在我你您他她它们这那和与把被给吗呢吧啊呀嗯哦么哪请就都也还很有好对行"
)


def split_words(text: str) -> set[str]:
    """Return the distinct words of `text`, and the n-grams of its unspaced scripts."""
    if text.isascii():
        return set(text.translate(_ASCII_SEPARATORS).split())
    text = unicodedata.normalize("NFKC", text)
    words = set(_WORD.findall(_UNSPACED_RUN.sub(" ", text)))
    for run in _UNSPACED_RUN.findall(text):
        words.update(run, map(add, run, run[1:]))
    return words


def normalize_words(words: Iterable[str]) -> list[str]:
    """Return the term for each of `words`."""
    folded = [word.lower() if word.isascii() else _fold_word(word) for word in words]
    stems = Stemmer.Stemmer("porter", 0).stemWords(folded)  # an instance is not thread-safe
    return [stem if len(word) > 2 else word for word, stem in zip(folded, stems, strict=True)]


def list_index_terms(words: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield each of `words` with each term under which it is indexed."""
    parents, parts = list(words), list(words)
    for word in words:
        for ascii_word in (word,) if word.isascii() else _ASCII_WORD.findall(word):
            for part in _split_identifier(ascii_word):
                parents.append(word)
                parts.append(part)
    return zip(parents, normalize_words(parts), strict=True)


def extract_query_terms(text: str) -> dict[str, float]:
    """Return the weight of each word in `text`, excluding stop words.

    Identifier parts and single characters have lower weights.
    """
    text = unicodedata.normalize("NFKC", text)
    weighted_terms = [
        term for run in _UNSPACED_RUN.findall(text) for term in _iter_unspaced_terms(run)
    ]
    for word in _WORD.findall(_UNSPACED_RUN.sub(" ", text)):
        weighted_terms += [
            (word.lower(), 1.0),
            *((part.lower(), 0.4) for part in _split_identifier(word)),
        ]
    max_weights = dict(sorted(weighted_terms, key=itemgetter(1)))
    return {
        word: weight
        for word, weight in max_weights.items()
        if word not in _STOP_WORDS and word.strip("_")
    }


def find_compound_words(text: str) -> set[str]:
    """Return adjacent word pairs concatenated, so that "code name" also finds "codename"."""
    return {
        first + second
        for first, second in _ADJACENT_WORDS.findall(text.lower())
        if first not in _STOP_WORDS and second not in _STOP_WORDS
    }


def to_index_tokens(word: str) -> str:
    """Return the space-separated tokens under which `word` is indexed: bigrams if not ASCII."""
    return word if word.isascii() else " ".join(map(add, word, word[1:])) or word


def is_acknowledgement(text: str) -> bool:
    """Return whether `text` is only an acknowledgement, such as "yes" or "continue"."""
    if len(text) > 80:
        return False
    words = set(_ASCII_WORD.findall(text.lower()))
    return words <= _ACKNOWLEDGEMENT_WORDS | _STOP_WORDS and not _CJK_ACKNOWLEDGEMENTS.sub(
        "", _ASCII_WORD.sub("", text)
    )


def _iter_unspaced_terms(run: str) -> Iterator[tuple[str, float]]:
    """Yield weighted terms for `run`. It has no word boundaries, so any bigram may be a word."""
    bigrams = list(map(add, run, run[1:]))
    stop_word_indexes = {
        index + offset
        for index, bigram in enumerate(bigrams)
        if bigram in _STOP_WORDS
        for offset in (0, 1)
    }
    is_significant = [
        index not in stop_word_indexes
        and character not in _FUNCTION_CHARACTERS
        and not _is_hiragana(character)
        for index, character in enumerate(run)
    ]
    for index, bigram in enumerate(bigrams):
        if significant_count := sum(is_significant[index : index + 2]):
            yield bigram, 1.0 if significant_count == 2 else 0.4
        elif all(map(_is_hiragana, bigram)) and not stop_word_indexes & {index, index + 1}:
            yield bigram, 0.15
    for index, character in enumerate(run):
        # A one-syllable Korean word starts the run, followed by its particle.
        if is_significant[index] and (_is_han(character) or (index == 0 and _is_hangul(character))):
            is_isolated = sum(is_significant[max(index - 1, 0) : index + 2]) == 1
            yield character, 0.7 if is_isolated else 0.3


def _is_hiragana(character: str) -> bool:
    return "\u3041" <= character <= "\u309f"


def _fold_word(word: str) -> str:
    decomposed = unicodedata.normalize("NFD", word.casefold())
    return unicodedata.normalize("NFC", _LATIN_ACCENTS.sub("", decomposed))


def _split_identifier(word: str) -> list[str]:
    """Return the extra terms for `word`: its identifier parts, or the prefix of a hash."""
    if len(word) > SHORT_HASH_LENGTH and _is_hex_hash(word):
        return [word[:SHORT_HASH_LENGTH]]
    if word.isalpha() and (word.islower() or word.istitle()):
        return []
    parts = _IDENTIFIER_PART.findall(word) if _is_identifier(word) and len(word) <= 80 else []
    numbered_matches = filter(None, map(_match_numbered_word, parts or [word]))
    return parts + [group for match in numbered_matches for group in match.groups()]
