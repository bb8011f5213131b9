"""The cache that queries share must never change a result."""

import pytest

from ctxladder.archive.sql.search_index import SqlSearchIndex
from ctxladder.recall import index_reader
from tests.support.conversations import make_assistant, make_user

# Its segment is large enough that later segments are not merged into it, which resets the cache.
OPENING = [make_user(" ".join(f"crate{index}" for index in range(1500)))]
SECRET = make_user("The vault code is kestrel.")


def list_cached_texts():
    return [text for cache in index_reader._caches.values() for text in cache.texts.values()]


def test_cached_results_equal_uncached_results_while_segments_are_merged(ladder, archive_url):
    session, writer = ladder().session("s"), ladder().session("s")
    session.remember(OPENING)
    for index in range(12):
        writer.remember([make_user(f"Parcel {index} is in zone{index % 3}.")])
        query = f"parcel zone{index % 3}"
        excerpts = session.excerpts(query)
        assert index + 1 in [excerpt.position for excerpt in excerpts]
        assert excerpts == ladder().session("s").excerpts(query)


def test_repeated_query_reads_no_postings_or_passages(ladder, monkeypatch):
    session = ladder().session("s")
    session.remember([*OPENING, SECRET])
    expected = session.recall("vault")
    for name in ("read_chunks", "read_passages", "read_message_passages"):
        monkeypatch.delattr(SqlSearchIndex, name)
    assert "kestrel" in expected
    assert session.recall("vault") == expected


def test_text_that_another_process_forgot_is_not_served_from_the_cache(ladder, archive_url):
    session = ladder().session("s")
    session.remember([*OPENING, SECRET])
    assert "kestrel" in session.recall("kestrel vault")
    ladder().forget(text="kestrel")
    assert session.recall("kestrel") == ""
    assert "The vault code is [forgotten]" in session.recall("vault")


@pytest.mark.parametrize("is_whole_session", [False, True])
def test_forgetting_releases_cached_text_at_once(ladder, is_whole_session):
    index_reader._caches.clear()
    running = ladder()
    session = running.session("s")
    session.remember([SECRET])
    session.recall("vault")
    assert list_cached_texts() == [SECRET["content"]]
    if is_whole_session:
        session.forget()
    else:
        running.forget(text="kestrel")
    assert list_cached_texts() == []


def test_cached_passages_of_an_abandoned_branch_are_skipped(ladder):
    session, history = ladder().session("s"), [*OPENING, make_assistant("Noted.")]
    session.prepare([*history, SECRET])
    assert "kestrel" in session.recall("vault")
    session.prepare([*history, make_user("The vault code is osprey.")])
    text = session.recall("vault")
    assert "osprey" in text
    assert "kestrel" not in text


def test_cache_over_the_limit_is_discarded(ladder, monkeypatch):
    index_reader._caches.clear()
    monkeypatch.setattr(index_reader, "MAX_CACHE_BYTES", 100)
    session = ladder().session("s")
    session.remember([SECRET])
    assert "kestrel" in session.recall("vault")
    assert not index_reader._caches
