"""Query parsing: weighted terms, synonyms, and the speaker and date that a query mentions."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import lru_cache

from ctxladder.core.terms import extract_query_terms, find_compound_words, to_index_tokens
from ctxladder.core.text import replace_lone_surrogates

MAX_QUERY_CHARACTERS = 2000  # only the start and the end of a longer text are used
MAX_QUERY_WORDS = 96
COMPOUND_WORD_LIMIT = 20  # compound terms are added only to queries with fewer words
SYNONYM_WEIGHT = 0.6  # the fraction of a word's weight that a synonym scores

_ABOUT_ANSWERS_PATTERN = re.compile(
    r"\byou(?:'ve| have| had)? (?:\w+ )?(?:\w+ed|said|told|gave|wrote|made|found)\b|\bdid you\b"
    r"|\byour (?:\w+ )?(?:answer|suggestion|advice|recommendation|plan|list)|\bremind me\b"
    r"|\b(?:previous|earlier|last) (?:conversation|chat|discussion)"
    r"|你.{0,6}(?:说|推荐|建议|提到|告诉|给|写|分享)|教えてくれた|言ってた|추천한|말한",
    re.IGNORECASE,
)
_ABOUT_TIME_PATTERN = re.compile(
    r"\Awhen\b|\bhow long\b|\bhow many (?:days|weeks|months|years)"
    r"|\b(?:what|which) (?:day|date|month|year)|什么时候|哪天|多久|いつ|언제",
    re.IGNORECASE,
)
_QUESTION_PATTERN = re.compile(
    r"[?？¿؟]|(?:\A|[.,:!] |\n)(?:wh(?:at|ich|o|ere|en|y)|how)\b|\b(?:remind|tell|give) me\b"
    r"|\A(?:is|are|was|were|does|did|has|(?:do|have) (?:we|i|you)|list|repeat|recap)\b"
    r"|\b(?:explain|summari[sz]e)\b|\b(?:dig|look) (?:it |that )?up\b|[找查]一下|[帮幫]我[找查]"
    r"|\b(?:remember|recall|earlier)\b|什[么麼]|多少|[哪啥谁誰吗嗎]|来着|[记記]得|告[诉訴]我|之前"
    r"|ですか|っけ|教えて|뭐|알려",
    re.IGNORECASE,
)
# An instruction that is phrased as a question, up to the end of its sentence.
_POLITE_COMMAND_PATTERN = re.compile(
    r"\b(?:can|could|would|will) (?:you|we) (?:(?:please|also|just|now) )*+"
    r"(?!tell|remind|re(?:call|member|peat|cap)|explain|clarify|summari|list|give|say|confirm|find"
    r"|dig|look|show|check|still|use|quote)(?:[^.?\n]|\.\w)*+\??",
    re.IGNORECASE,
)
# An instruction with one of these depends on something that was said before.
_BACK_REFERENCE_PATTERN = re.compile(
    r"\b(?:i|we|you)(?:'ve| have| had)? (?:said|told|gave|mentioned|agreed|decided|discussed|chose"
    r"|picked|settled|suggested|found|saw|used)\b|\b(?:previously|originally|last time|as before"
    r"|as agreed|as discussed|at the (?:start|beginning)|the usual)\b"
    r"|[刚剛]才|上次|先前|[当當][时時初]|[说說][过過好]|さっき|以前|前回|아까|이전에|지난번",
    re.IGNORECASE,
)

# Alternative spellings, any of which matches. A spelling may have several tokens.
Term = tuple[str, ...]


@dataclass(frozen=True)
class Query:
    """A parsed search query. Each dict maps a term to its weight."""

    words: Collection[str]
    terms: dict[Term, float]
    compound_terms: dict[Term, float]  # speculative: no penalty if they match nothing
    date_terms: dict[str, float]
    speaker: str  # the speaker that it mentions, or "" unless there is exactly one
    is_question: bool  # it requests information, or refers to something that was said before
    is_about_answers: bool  # it asks about the assistant's earlier replies
    is_about_time: bool


def parse_query(text: str, speakers: Collection[str], today: date) -> Query:
    """Parse `text` into a query.

    `speakers` are the names that it may mention; `today` resolves relative dates.
    """
    if len(text) > MAX_QUERY_CHARACTERS:
        text = f"{text[: MAX_QUERY_CHARACTERS // 2]} {text[-MAX_QUERY_CHARACTERS // 2 :]}"
    date_weights, remaining_text = extract_date_terms(replace_lone_surrogates(text), today)
    word_weights = extract_query_terms(remaining_text)
    if not word_weights and (word := remaining_text.strip().lower()).isalpha():
        word_weights = {to_index_tokens(word): 1.0}  # a search for one stop word
    mentioned_speakers = [
        name for name in speakers if extract_query_terms(name).keys() & word_weights.keys()
    ]
    for name in mentioned_speakers:
        word_weights = {
            word: weight
            for word, weight in word_weights.items()
            if word not in extract_query_terms(name)
        } or word_weights
    ranked_words = sorted(word_weights, key=lambda word: (-word_weights[word], -len(word), word))
    top_words = ranked_words[:MAX_QUERY_WORDS]
    top_weights = {word: word_weights[word] for word in top_words}
    uses_compounds = 0 < len(top_words) < COMPOUND_WORD_LIMIT
    return Query(
        top_words,
        _expand_terms(top_weights, remaining_text) if top_words else {},
        {(word,): 0.7 for word in find_compound_words(remaining_text) if uses_compounds},
        date_weights,
        mentioned_speakers[0] if len(mentioned_speakers) == 1 else "",
        _is_question(text),
        bool(_ABOUT_ANSWERS_PATTERN.search(text)),
        bool(_ABOUT_TIME_PATTERN.search(text)),
    )


def _is_question(text: str) -> bool:
    return bool(
        _QUESTION_PATTERN.search(_POLITE_COMMAND_PATTERN.sub("", text))
        or _BACK_REFERENCE_PATTERN.search(text)
    )


def _expand_terms(word_weights: dict[str, float], text: str) -> dict[Term, float]:
    """Return weighted terms, dividing each word's weight between its forms and its synonyms."""
    terms: defaultdict[Term, float] = defaultdict(float)
    for word in dict.fromkeys(find_cjk_synonym_words(text)):
        terms[tuple(map(to_index_tokens, get_synonyms(word)))] = SYNONYM_WEIGHT
        word_weights = word_weights | dict.fromkeys(
            to_index_tokens(word).split(), 1 - SYNONYM_WEIGHT
        )
    for word, weight in word_weights.items():
        if word.isascii() and (synonyms := tuple(map(to_index_tokens, get_synonyms(word)))):
            terms[synonyms] = max(terms[synonyms], SYNONYM_WEIGHT * weight)
            weight *= 1 - SYNONYM_WEIGHT
        terms[get_word_forms(word)] = max(terms[get_word_forms(word)], weight)
    return dict(terms)


_MONTH_NAMES = (
    "january february march april may june july august september october november december".split()
)
_MONTH = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTH_NAMES)
_YEAR = r"(?:,? (?P<year>\d{4}))?"
_DATE_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?P<year>\d{4})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)",
        r"(?:(?P<year>\d{4}) ?[年년] ?)?(?P<month>\d\d?) ?[月월](?: ?(?P<day>\d\d?) ?[日号일]?)?",
        rf"\b(?P<day>\d\d?)(?:st|nd|rd|th)? (?:of )?(?P<month>{_MONTH})\b{_YEAR}",
        rf"\b(?P<month>{_MONTH})\.? (?P<day>\d\d?)(?:st|nd|rd|th)?\b{_YEAR}",
        rf"\b(?P<month>{_MONTH}),? (?P<year>\d{{4}})",
        rf"\b(?:in|of|during|last|early|late|mid|since) (?P<month>{_MONTH})\b",
    )
)
_DAYS_AGO = {"yesterday": 1, "昨天": 1, "昨日": 1, "어제": 1, "前天": 2}
LEAP_YEAR = 2000


@lru_cache(maxsize=64)
def format_date_terms(day: date) -> tuple[str, ...]:
    """Return the index terms for `day` and its month, each with and without the year."""
    return f"on_{day:%Y%m%d}", f"on_{day:%m%d}", f"in_{day:%Y%m}", f"in_{day:%m}"


def extract_date_terms(text: str, today: date) -> tuple[dict[str, float], str]:
    """Return weighted terms for the date that `text` mentions, and the remaining text.

    An event is often reported during the following week, so those days have half weight.
    """
    lowered = text.lower()
    for word, days in _DAYS_AGO.items():
        if word in lowered:
            return {f"on_{today - timedelta(days):%Y%m%d}": 1.0}, text
    for pattern in _DATE_PATTERNS:
        if (match := pattern.search(lowered)) and (terms := _build_date_terms(match.groupdict())):
            return terms, text[: match.start()] + " " + text[match.end() :]
    return {}, text


def _build_date_terms(groups: dict[str, str | None]) -> dict[str, float]:
    year, month, day = groups.get("year"), groups["month"] or "", groups.get("day")
    with suppress(ValueError, OverflowError):
        month_number = (
            int(month)
            if month.isdigit()
            else [name[:3] for name in _MONTH_NAMES].index(month[:3]) + 1
        )
        first_day = date(int(year or LEAP_YEAR), month_number, int(day or 1))
        year_format = "%Y" if year else ""
        last_day = first_day if day else (first_day + timedelta(31)).replace(day=1) - timedelta(1)
        following_week = {
            f"on_{last_day + timedelta(offset):{year_format}%m%d}": 0.5 for offset in range(1, 8)
        }
        return following_week | {
            f"on_{first_day:{year_format}%m%d}" if day else f"in_{first_day:{year_format}%m}": 1.0
        }
    return {}


# Word forms that the stemmer does not reduce to the same stem.
_IRREGULAR_FORMS = """
    begin/began/begun break/broke/broken bring/brought build/built buy/bought
    catch/caught child/children/kid choose/chose/chosen come/came draw/drew/drawn drive/drove/driven
    eat/ate/eaten fall/fell feel/felt find/found fly/flew/flown forget/forgot give/gave/given
    go/went/gone grow/grew/grown hear/heard hide/hid/hidden hold/held keep/kept know/knew/known
    lead/led leave/left lose/lost make/made meet/met pay/paid person/people ride/rode run/ran
    see/saw/seen sell/sold send/sent sing/sang speak/spoke spend/spent swim/swam take/took/taken
    teach/taught think/thought throw/threw/thrown wear/wore win/won write/wrote/written
    mother/mom/mum father/dad favorite/favourite/fave color/colour"""

# Common technical terms with their abbreviations and translations. Tools print English regardless
# of the user's language.
_SYNONYM_GROUPS = """
    account/账号/账户/帐号/アカウント/계정 address/addr/ip/地址/アドレス/주소
    admin/administrator/管理员 alert/alarm/告警/报警 algorithm/algo/算法 api/endpoint/接口
    argument/arg/parameter/param/参数 auth/authentication/login/认证/登录/鉴权/認証/인증
    backup/备份/バックアップ/백업 branch/分支/ブランチ/브랜치 bucket/存储桶 budget/预算/予算/예산
    cache/缓存/キャッシュ/캐시 certificate/cert/证书/証明書/인증서
    checksum/hash/digest/sha/校验和/哈希 cluster/集群 codename/代号/コードネーム/코드명
    command/cmd/命令 commit/提交/コミット/커밋 config/configuration/cfg/conf/配置/设置/設定/설정
    connection/conn/连接/接続/연결 container/容器 customer/客户
    database/db/数据库/データベース/데이터베이스 deadline/截止/期限/締切/마감
    decide/decision/agreed/决定/决策/敲定/決定/결정 default/默认 delete/remove/删除
    dependency/deps/依赖 deploy/release/rollout/部署/发布/上线/发版/デプロイ/リリース/배포
    development/dev/开发 directory/dir/folder/目录/文件夹 disk/磁盘/硬盘 documentation/docs/文档
    domain/域名 email/邮箱/邮件 environment/env/环境/環境/환경
    error/exception/错误/报错/异常/エラー/오류 expire/expiry/ttl/过期/到期/有效期/만료
    fail/failure/失败/失敗/실패 flag/toggle/开关 gateway/网关
    host/hostname/server/主机/服务器/ホスト/サーバー/호스트/서버 id/identifier/编号 interval/间隔
    key/密钥/秘钥 kubernetes/k8s latency/延迟/耗时 license/licence/许可证 log/日志
    maximum/max/limit/最大/最多/上限/限制/최대 memory/mem/ram/内存/メモリ/메모리 migration/迁移
    minimum/min/最小/最少/下限 owner/maintainer/负责人/担当/담당
    password/passwd/passphrase/密码/口令/パスワード/비밀번호 path/路径/パス/경로 permission/权限
    pool/连接池 port/端口/ポート/포트 postgres/postgresql/pg process/pid/进程
    production/prod/生产/线上/本番/운영 protocol/协议 proxy/代理 queue/队列 quota/配额
    region/区域/地域 replica/副本/从库 repository/repo/仓库 request/请求
    retry/retries/重试/リトライ/재시도 rollback/revert/回滚 service/svc/服务 size/大小
    staging/预发 temporary/temp/tmp/临时 test/测试/テスト/테스트 thread/线程 threshold/阈值
    ticket/工单 timeout/超时/タイムアウト/타임아웃 token/令牌 url/link/链接/网址 username/用户名
    version/版本/バージョン/버전"""


def _index_groups_by_word(table: str) -> dict[str, tuple[str, ...]]:
    groups = [tuple(group.split("/")) for group in table.split()]
    return {word: group for group in groups for word in group}


_FORMS_BY_WORD, _SYNONYMS_BY_WORD = (
    _index_groups_by_word(_IRREGULAR_FORMS),
    _index_groups_by_word(_SYNONYM_GROUPS),
)
_CJK_SYNONYM_PATTERN = re.compile(
    "|".join(
        sorted((word for word in _SYNONYMS_BY_WORD if not word.isascii()), key=len, reverse=True)
    )
)


def get_word_forms(word: str) -> tuple[str, ...]:
    """Return the irregular forms of `word`, or only `word` if it has none."""
    return _FORMS_BY_WORD.get(word) or _FORMS_BY_WORD.get(word.removesuffix("s")) or (word,)


def get_synonyms(word: str) -> tuple[str, ...]:
    """Return the synonym group that contains `word` or its stem, or an empty tuple."""
    stems = (word.removesuffix(suffix) for suffix in ("", "s", "d", "ed", "ing", "ment"))
    return next((_SYNONYMS_BY_WORD[stem] for stem in stems if stem in _SYNONYMS_BY_WORD), ())


def find_cjk_synonym_words(text: str) -> list[str]:
    """Return the Chinese, Japanese and Korean words in `text` that have synonyms."""
    return _CJK_SYNONYM_PATTERN.findall(text)
