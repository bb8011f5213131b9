"""Token estimates without a tokenizer.

Each character has a cost, in hundredths of a token. For ASCII it depends on the class of the
character and of the one before it, since tokens start where words, cases and digit groups do.
For the rest of Unicode it depends on the script. The costs are fitted to be slightly above
DeepSeek's count, and on most text above o200k's; `benchmarks/tokens.py` measures their accuracy.

The loops over ordinary text all run inside `translate`, `unhexlify`, `count` and `adler32`.
"""

import re
from binascii import unhexlify
from operator import ne
from string import ascii_lowercase, ascii_uppercase, digits, punctuation
from zlib import adler32

# A row holds a character class, then the cost of following one of its members with a character of
# each class, in row order. There are sixteen classes so that a pair of them fits in a byte.
# fmt: off
_CHARACTER_CLASSES = (
    #               eo  aiu  nrs  cdf  bgj  A-Z  0-9   sp   \n   \t  -=_   ./  "(,  !$%  ctl  etc
    ("eo",        ( 51,   0,   0,   0,  25,  89,  98,  55,  97, 107, 105, 121,  61, 101, 104,   0)),
    ("aiu",       (  8,  60,   0,   0,  18, 133,  73, 205, 136,  99, 123, 129, 145, 114, 104,   0)),
    ("nrst",      (  0,   0,  10,   3,   1,  45, 117,  61,  84, 109,  95,  46,   1,  19, 104,   0)),
    ("cdfhlmpwy", (  0,   2,   9,  53,  50, 105, 105,   4,  95, 108, 103,  72,  64,  86, 104,   0)),
    ("bgjkqvxz",  ( 32,   2,  61, 151,  31, 148, 126, 112, 107, 104, 106,  87,  82, 100, 104,   0)),
    (ascii_uppercase,
                  ( 29,  89,   0,  18,  62,  50, 100,  58, 106, 100,  89,  86, 101, 116, 102,   0)),
    (digits,      ( 91, 105, 114,  90, 113,  97,   2, 135, 119, 102,  95,  97, 134,  96, 104,   0)),
    (" ",         ( 23,  18,   0,   0,  85,  25,  94,   1,  15,  90,   7,   1,  11,  16, 101,   0)),
    ("\n",        (107,  92,  98,  94, 110, 123, 105,  18,   6, 118, 110,  74, 100, 102, 103,   0)),
    ("\t",        ( 51,   2,   2,   4,  14,  51, 107,  62,  13,  12, 104, 102, 107, 103, 103,   0)),
    ("-=_*#",     ( 17,  51,  40,  64,  54,  32, 112,  29,  14, 102,   7,  20,   4,  24, 104,   0)),
    ("./",        ( 38,  67,   6,  46,  12,  51, 107,  66,   0,  99,  13,   2,  61,  15, 103,   0)),
    ("\"'`()[]{},;:",
                  ( 46,  66,  50,  69,  74, 105,  66,  45,   0, 111,  49,   3,  48,  64, 104,   0)),
    ("\\!$%&+<>?@^|~",
                  (113,  66,  51,  95,  89, 122, 114,  60,   4, 103,  46,   2,  75,  73, 104,   0)),
    # Control characters, then everything outside ASCII.
    ("",          (104, 104, 104, 104, 104, 104, 104, 102, 103, 103, 104, 103,  99, 104, 104,   0)),
    ("",          (  1,  27,   0,   1,  28,  99, 103,  48,  76,  58, 112, 119,  73, 107,  94,   0)),
)

# A second cost for each pair, with finer classes of lowercase letters. Pairs that are rare in
# English and in code mark the languages whose words a tokenizer splits into short pieces.
_LETTER_CLASSES = (
    #              a    e    i    o    u    k  jqx    t   mn    s   lr    h  cfp  bdg   sp  etc
    ("a",      (  0,  16,  20,   4,   3,   7,   1,   0,  13,   1,  16,   0,   1,   0,   0,   0)),
    ("e",      (  3,  12,  33,   1,   6,  18,   3,  20,   0,   0,   4,   0,   3,   0,   1,   0)),
    ("i",      (  8,  18,   1,   1,  14,  19,  13,   2,   1,   2,  21,   5,   0,  23,  33,   0)),
    ("o",      (  3,  14,   0,  17,   0,   7,  21,   0,   0,   0,   0,   0,   1,   0,   0,   0)),
    ("u",      (  0,   0,   2,   8,   5,   1,   6,   0,   0,   6,   2,   0,   0,  10,  42,   0)),
    ("k",      (  0,  18,  15,  28,   7,   3,   1,  10,   0,  10,   3,   0,   6,   0,   0,   0)),
    ("jqxz",   (  4,   0,  28,   0,   0,   0,   2,   0,   7,   0,   4,  22,   0,   2,  35,   0)),
    ("t",      (  0,   0,   0,   0,   0,   0,   7,  21,   2,   0,   0,   2,   4,   1,   0,   0)),
    ("mn",     ( 24,  18,  12,  23,   5,  22,   1,   0,  21,   0,   5,   0,   0,   0,   1,   0)),
    ("s",      (  0,   0,  21,   1,   0,  15,   0,   0,   6,  21,  36,  18,   0,  13,   1,   0)),
    ("lr",     ( 11,   0,   4,   3,   1,   0,   0,  31,  15,   4,  21,  10,   0,   5,  23,   0)),
    ("h",      ( 32,   7,  19,   0,   0,   2,   1,   0,   4,   0,  13,   0,  13,   0,   5,   0)),
    ("cfpwy",  (  0,   0,   2,   0,   0,   0,   0,   0,  52,   0,   0,   0,  42,  23,   0,   0)),
    ("bdgv",   (  9,   0,  44,  28,   0,   0,   0,   8,   4,   0,  25,  42,  15,  33,   2,   0)),
    (" ",      ( 39,  33,   0,   1,   9,  17,   0,   0,  47,   0,   1,   2,   0,  18,   0,   0)),
    ("",       (  0,   0,   4,   3,  16,   3,   7,   0,   0,  17,   0,   0,   0,  19,   0,   0)),
)
# fmt: on
# Rows, as hex digits. In both tables the last class costs 0 after any other, so it can pad a text.
_CONTROL_CLASS, _LAST_CLASS = b"e", b"f"
_LINE_START_CLASS, _WORD_START_CLASS = b"8", b"e"  # what precedes a text: "\n" and " "

# Extra costs per occurrence of patterns that are longer than a pair. "a" matches a lowercase
# letter, "0" for a digit and "." for any other visible character.
_PATTERN_COSTS = (
    (b"  a", 103),  # one space joins the word after it, but several make a token
    (b"  .", 105),  # the same before capitals and punctuation
    (b"a" * 14, 247),  # long words are rare, and split into short pieces
    (b"0" * 4, 129),  # numbers split into groups of three digits
)

# A run of one punctuation character is a token or two, but in a mixed run, such as an ASCII grid,
# each change of character costs nearly one token.
_PUNCTUATION = f"{punctuation} ".encode()
_IS_PUNCTUATION = bytes(byte in _PUNCTUATION for byte in range(256))
_MIN_RUN_MASK = b"\1" * 24
_PUNCTUATION_RUN = re.compile(b"[%b]{%d,}" % (re.escape(_PUNCTUATION), len(_MIN_RUN_MASK)))
_CHANGE_COST, _FREE_CHANGE_COUNT = 65, 8

# In a test runner's progress line, a status letter ends one run of dots and starts another.
_PROGRESS_LETTER = re.compile(rb"\.\.[A-Za-z]")
_PROGRESS_LETTER_COST = 149

# The extra cost of a non-ASCII character: the first code point of a range, and the cost from there
# to the next range. Where a vocabulary lacks a script, each UTF-8 byte is a token.
_SCRIPT_COSTS = (
    (0x0000, 102),  # Latin-1 symbols
    (0x00C0, 200),  # Latin-1 letters
    (0x00E6, 200),  # the letters ae to i with diaeresis
    (0x00F0, 200),  # the remaining Latin-1 letters
    (0x0100, 128),  # Latin Extended-A
    (0x0116, 130),  # e with a dot or an ogonek
    (0x011A, 128),  # Latin Extended-A, continued
    (0x016A, 192),  # u with a macron to u with an ogonek
    (0x0174, 128),  # the rest of Latin Extended-A
    (0x0180, 130),  # Latin Extended-B
    (0x0220, 200),  # phonetics, combining marks
    (0x0370, 52),  # Greek
    (0x0400, 86),  # Cyrillic capitals
    (0x0430, 38),  # Russian letters
    (0x044A, 36),  # the hard sign, frequent in Bulgarian
    (0x044B, 32),  # the last Russian letters
    (0x044D, 190),  # the letter e, frequent in Mongolian
    (0x044E, 34),  # the letters yu and ya
    (0x0450, 142),  # other Cyrillic
    (0x0492, 272),  # Cyrillic of Central Asia
    (0x0530, 64),  # Armenian
    (0x0590, 130),  # Hebrew points
    (0x05D0, 54),  # Hebrew
    (0x0600, 46),  # Arabic
    (0x064B, 64),  # Arabic vowel marks
    (0x0671, 86),  # Persian and Urdu letters
    (0x06C6, 252),  # Uyghur and Kurdish vowels
    (0x06CC, 64),  # Persian yeh
    (0x06CD, 216),  # other Arabic letters
    (0x0700, 200),  # Syriac, Thaana
    (0x0800, 300),  # rare scripts
    (0x0900, 70),  # Devanagari
    (0x0980, 62),  # Bengali
    (0x0A00, 112),  # Gurmukhi, Gujarati
    (0x0B00, 126),  # Oriya
    (0x0B80, 58),  # Tamil
    (0x0C00, 100),  # Telugu, Kannada, Malayalam, Sinhala
    (0x0E00, 48),  # Thai
    (0x0E80, 200),  # Lao, Tibetan
    (0x1000, 94),  # Myanmar, Georgian
    (0x1100, 300),  # Jamo, Ethiopic, rare scripts
    (0x1780, 128),  # Khmer
    (0x1800, 300),  # rare scripts
    (0x1EA0, 36),  # Vietnamese
    (0x1F00, 220),  # polytonic Greek
    (0x2000, 100),  # dashes, quotation marks
    (0x2030, 200),  # arrows, mathematics
    (0x2500, 20),  # the horizontal line of box drawing
    (0x2501, 50),  # the heavy horizontal line
    (0x2502, 148),  # other box drawing
    (0x2550, 30),  # the double horizontal line
    (0x2551, 170),  # double box drawing
    (0x2580, 100),  # blocks
    (0x25A0, 220),  # shapes, dingbats
    (0x2800, 300),  # Braille, rare symbols
    (0x3000, 100),  # CJK punctuation
    (0x3040, 66),  # kana
    (0x3100, 300),  # Bopomofo, rare Han
    (0x4E00, 230),  # Han
    (0xA000, 300),  # rare Hangul, surrogates, private use
    (0xFE00, 150),  # variation selectors
    (0xFE10, 260),  # presentation forms
    (0xFF00, 100),  # full-width punctuation and digits
    (0xFF21, 200),  # full-width letters, half-width kana
    (0xFFF0, 100),  # the replacement character
    (0x10000, 400),  # rare scripts
    (0x1F000, 300),  # flags, playing cards
    (0x1F300, 250),  # emoji: weather, food
    (0x1F3C0, 300),  # emoji: sport, animals
    (0x1F440, 250),  # emoji: people, objects
    (0x1F540, 300),  # emoji: clocks, rare objects
    (0x1F600, 220),  # emoji: faces
    (0x1F640, 300),  # emoji: transport, and recent additions
    (0x1FB00, 400),  # rare Han and the rest
)

# National character sets list the common characters, which tokenizers encode most efficiently.
# A row holds a codec, the lead and trail bytes of its common range, and the cost. Later rows
# override earlier ones.
_COMMON_CHARACTER_COSTS = (
    ("big5", range(0xA4, 0xC6), [*range(0x40, 0x7F), *range(0xA1, 0xFF)], 164),  # traditional Han
    ("gb2312", range(0xB0, 0xD8), range(0xA1, 0xFF), 112),  # simplified Han
    ("euc_kr", range(0xB0, 0xC9), range(0xA1, 0xFF), 82),  # Korean
)
# The most frequent characters of modern Chinese, which mostly merge into longer words.
_FREQUENT_CHINESE = "的了是在我你他们这个么说要会就都还很没可以能到对时候后里吗呢"
_FREQUENT_CHINESE_COST = 44

# The decimal digits of the scripts from Arabic to Khmer do not merge as their letters do.
_NATIVE_DIGIT_RANGE, _NATIVE_DIGIT_COST = range(0x0660, 0x1800), 220
_DEVANAGARI_DIGIT_RANGE, _DEVANAGARI_DIGIT_COST = range(0x0966, 0x0970), 124  # one token each

# The low half of an Adler-32 checksum is the sum of the bytes modulo 65,521, so it is exact for
# this many bytes. It is several times faster than `sum`.
_CHECKSUM_CHUNK_BYTES = 256

# Costs outside ASCII are stored halved, so that four tokens fit in a byte.
_NON_ASCII_COST_UNIT = 2


def _build_class_table(classes: tuple[tuple[str, object], ...], default_class: bytes) -> bytes:
    """Map each byte to its row in `classes`, as a hex digit; unlisted ASCII to `default_class`."""
    table = bytearray(default_class * 128 + _LAST_CLASS * 128)
    for row, (members, _) in enumerate(classes):
        for member in members:
            table[ord(member)] = ord(f"{row:x}")
    return bytes(table)


def _build_pattern_table() -> bytes:
    """Map each byte to its symbol in `_PATTERN_COSTS`."""
    table = bytearray(range(ord(" ") + 1)).ljust(256, b".")
    for members, symbol in (ascii_lowercase, "a"), (digits, "0"):
        for member in members:
            table[ord(member)] = ord(symbol)
    return bytes(table)


def _build_non_ascii_cost_table() -> bytes:
    """Map each code point to its cost, in multiples of `_NON_ASCII_COST_UNIT`."""
    table = bytearray()
    ends = [start for start, _ in _SCRIPT_COSTS[1:]] + [0x110000]
    for (_, cost), end in zip(_SCRIPT_COSTS, ends, strict=True):
        table += bytes([cost // _NON_ASCII_COST_UNIT]) * (end - len(table))
    for codec, lead_bytes, trail_bytes, cost in _COMMON_CHARACTER_COSTS:
        codes = bytes(
            byte for lead in lead_bytes for trail in trail_bytes for byte in (lead, trail)
        )
        for char in codes.decode(codec, "ignore"):
            table[ord(char)] = cost // _NON_ASCII_COST_UNIT
    for code in _NATIVE_DIGIT_RANGE:
        if chr(code).isdecimal():
            table[code] = max(table[code], _NATIVE_DIGIT_COST // _NON_ASCII_COST_UNIT)
    for code in _DEVANAGARI_DIGIT_RANGE:
        table[code] = _DEVANAGARI_DIGIT_COST // _NON_ASCII_COST_UNIT
    for char in _FREQUENT_CHINESE:
        table[ord(char)] = _FREQUENT_CHINESE_COST // _NON_ASCII_COST_UNIT
    return bytes(table)


_CLASS_TABLE = _build_class_table(_CHARACTER_CLASSES, _CONTROL_CLASS)
_PAIR_COST_TABLE = bytes(cost for _, costs in _CHARACTER_CLASSES for cost in costs)
_LETTER_CLASS_TABLE = _build_class_table(_LETTER_CLASSES, _LAST_CLASS)
_LETTER_PAIR_COST_TABLE = bytes(cost for _, costs in _LETTER_CLASSES for cost in costs)
_PATTERN_TABLE = _build_pattern_table()
_NON_ASCII_COST_TABLE = _build_non_ascii_cost_table()
_ASCII_BYTES = bytes(range(0x80))
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))

_MAX_SLICE_LENGTH = 1 << 17  # each pass over a slice holds the GIL, and so blocks other requests


def estimate_tokens(text: str) -> int:
    """Return the estimated token count of `text`, biased toward overestimation.

    Only the empty string returns 0, and appending to a text never lowers its estimate. Lone
    surrogates are accepted.
    """
    if not text:
        return 0
    if len(text) > _MAX_SLICE_LENGTH:
        starts = range(0, len(text), _MAX_SLICE_LENGTH)
        return sum(estimate_tokens(text[start : start + _MAX_SLICE_LENGTH]) for start in starts)
    if text.isascii():
        data = text.encode()
        cost = 0
    else:
        data = text.encode("utf-8", "surrogatepass")
        non_ascii = data.translate(None, _ASCII_BYTES).decode("utf-8", "surrogatepass")
        cost = _NON_ASCII_COST_UNIT * _sum_bytes(
            non_ascii.translate(_NON_ASCII_COST_TABLE).encode("latin-1")
        )
        data = data.translate(None, _CONTINUATION_BYTES)

    cost += _sum_bytes(
        _pack_pairs(_LINE_START_CLASS, data.translate(_CLASS_TABLE)).translate(_PAIR_COST_TABLE)
        + _pack_pairs(_WORD_START_CLASS, data.translate(_LETTER_CLASS_TABLE)).translate(
            _LETTER_PAIR_COST_TABLE
        )
    )
    if ".." in text:
        cost += _PROGRESS_LETTER_COST * len(_PROGRESS_LETTER.findall(data))

    symbols = data.translate(_PATTERN_TABLE)
    for pattern, extra_cost in _PATTERN_COSTS:
        cost += extra_cost * symbols.count(pattern)
    if len(data) >= len(_MIN_RUN_MASK) and _MIN_RUN_MASK in data.translate(_IS_PUNCTUATION):
        for run in _PUNCTUATION_RUN.findall(data):
            cost += _CHANGE_COST * max(0, sum(map(ne, run, run[1:])) - _FREE_CHANGE_COUNT)
    return (cost + 50) // 100 or 1


def _pack_pairs(start_class: bytes, classes: bytes) -> bytes:
    """Return one byte for each adjacent pair in `start_class + classes`, which are hex digits."""
    # Two copies, one at an odd offset and one at an even offset, yield every pair once.
    if len(classes) % 2:
        return unhexlify(b"".join((start_class, classes, classes, _LAST_CLASS)))
    return unhexlify(b"".join((start_class, classes, _LAST_CLASS, classes)))


def _sum_bytes(data: bytes) -> int:
    """Return `sum(data)`."""
    if len(data) <= _CHECKSUM_CHUNK_BYTES:
        return adler32(data, 0) & 0xFFFF
    total = 0
    for start in range(0, len(data), _CHECKSUM_CHUNK_BYTES):
        total += adler32(data[start : start + _CHECKSUM_CHUNK_BYTES], 0) & 0xFFFF
    return total
