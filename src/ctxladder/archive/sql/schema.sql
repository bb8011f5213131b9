-- Format 2. A `link` is a prefix hash: the hash of a message's digest and of the link before it.
-- A `position` is a message's index, and a `seal` is a CRC-32 checksum.
-- This is SQLite's dialect; the PostgreSQL back end translates the column types.

-- All text: each distinct message, view, checkpoint and pin, once, as JSON.
CREATE TABLE bodies (
    id     INTEGER PRIMARY KEY,
    hash   BLOB NOT NULL UNIQUE,   -- in SQLite its id, once it is erased
    format TEXT NOT NULL,
    json   BLOB NOT NULL
);

CREATE TABLE sessions (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    name        TEXT NOT NULL UNIQUE,
    created     REAL NOT NULL,
    updated     REAL NOT NULL,
    head        BLOB NOT NULL,     -- the last link of the current branch
    length      INTEGER NOT NULL,  -- of that branch
    calibration BLOB NOT NULL,
    revision    INTEGER NOT NULL,  -- incremented by every write to the session
    owner       TEXT,              -- NULL: the session and its forks are their own owner
    parent      INTEGER,           -- the session that it was forked from
    is_anonymous      INTEGER NOT NULL DEFAULT 0,
    deletion_revision INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX sessions_by_owner ON sessions (owner);
CREATE INDEX sessions_by_parent ON sessions (parent);

-- Every message on every branch of a session.
CREATE TABLE entries (
    session  INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    link     BLOB NOT NULL,
    parent   BLOB NOT NULL,
    position INTEGER NOT NULL,
    body     INTEGER NOT NULL,     -- in bodies
    time     REAL NOT NULL,
    seal     INTEGER NOT NULL,     -- of its link and its body's JSON
    PRIMARY KEY (session, link)
) WITHOUT ROWID;
CREATE INDEX entries_by_link ON entries (link);
CREATE INDEX entries_by_body ON entries (body);

-- The view after each plan. It applies to any history that contains its link.
CREATE TABLE plans (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    session    INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    link       BLOB NOT NULL,
    position   INTEGER NOT NULL,
    policy     BLOB NOT NULL,      -- a hash of its inputs other than the messages
    request    BLOB NOT NULL,      -- the last link of the request that it was made for
    sleep      BLOB,               -- the compaction report; NULL if it only added a note
    view       INTEGER NOT NULL,   -- in bodies, without its checkpoint
    checkpoint INTEGER,            -- in bodies
    seal       INTEGER NOT NULL    -- of the JSON of its view and checkpoint
);
CREATE INDEX plans_by_session ON plans (session);
CREATE INDEX plans_by_policy ON plans (policy, link);
CREATE INDEX plans_by_view ON plans (view);
CREATE INDEX plans_by_checkpoint ON plans (checkpoint);

-- Maps the link of an edited or inserted message in an outgoing request to an original's link.
CREATE TABLE aliases (
    alias    BLOB NOT NULL,
    session  INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    link     BLOB NOT NULL,
    position INTEGER NOT NULL,
    is_added INTEGER NOT NULL,     -- a checkpoint or a note, which follows the link
    PRIMARY KEY (alias, session)
) WITHOUT ROWID;
CREATE INDEX aliases_by_session ON aliases (session);

CREATE TABLE pins (
    session  INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    id       INTEGER NOT NULL,
    link     BLOB NOT NULL,        -- the pinned message; for text, the head when it was pinned
    position INTEGER NOT NULL,
    body     INTEGER,              -- the text, in bodies; NULL for a message
    state    TEXT NOT NULL,        -- permanent, temporary, or removed (which reserves the id)
    last_plan INTEGER NOT NULL,    -- no plan up to this id can contain it
    PRIMARY KEY (session, id)
) WITHOUT ROWID;
CREATE INDEX pins_by_body ON pins (body);

-- A session's latest summary request, so that only one of its processes calls the model.
CREATE TABLE summaries (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    token   BLOB NOT NULL,
    start   INTEGER NOT NULL,
    stop    INTEGER NOT NULL,
    link    BLOB NOT NULL,         -- of the last message that it summarizes
    policy  BLOB NOT NULL,
    has_mutable_suffix INTEGER NOT NULL,
    state   TEXT NOT NULL,         -- pending, finished or failed
    expiry  REAL NOT NULL,         -- of the lease of the process that calls the model
    body    INTEGER,               -- the token and the finished tier, in bodies
    seal    INTEGER,
    PRIMARY KEY (session)
) WITHOUT ROWID;
CREATE INDEX summaries_by_body ON summaries (body);

-- The prompt tokens that a provider last reported, for the process that serves the next request.
CREATE TABLE usages (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    tokens  INTEGER NOT NULL,
    length  INTEGER NOT NULL,      -- of the request
    link    BLOB NOT NULL,         -- its last
    PRIMARY KEY (session)
) WITHOUT ROWID;

-- Forgotten messages, and kept messages with the same digest. See core/occurrences.py.
CREATE TABLE occurrences (
    session         INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    link            BLOB NOT NULL,
    digest          BLOB NOT NULL,
    previous_digest BLOB,
    next_digest     BLOB,
    deletion        BLOB,
    PRIMARY KEY (session, link)
) WITHOUT ROWID;

-- Forgotten texts. See core/redaction.py. They outlast the sessions that they apply to.
CREATE TABLE fingerprints (
    scope      BLOB NOT NULL,      -- the hash of a scope's name
    salt       BLOB NOT NULL,
    byte_count INTEGER NOT NULL,
    probe      INTEGER NOT NULL,
    hash       BLOB NOT NULL,
    PRIMARY KEY (scope, salt)
) WITHOUT ROWID;

-- Forgotten sessions, so that a host which still has their messages does not restore them.
CREATE TABLE tombstones (
    name BLOB PRIMARY KEY,         -- the hash of a name or a host key
    time REAL NOT NULL
) WITHOUT ROWID;

-- A host's own identifiers for a session.
CREATE TABLE host_keys (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    kind    TEXT NOT NULL,
    key     TEXT NOT NULL,
    PRIMARY KEY (session, kind, key)
) WITHOUT ROWID;
CREATE INDEX host_keys_by_key ON host_keys (kind, key);

-- The client and the project directory of a session.
CREATE TABLE origins (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    body    INTEGER NOT NULL,      -- in bodies
    PRIMARY KEY (session)
) WITHOUT ROWID;
CREATE INDEX origins_by_body ON origins (body);

-- The key that signs handles.
CREATE TABLE secret (
    id    INTEGER PRIMARY KEY CHECK (id = 1),
    value BLOB NOT NULL
);

-- The search index.
-- It is derived from `entries`, and may be emptied at any time.
CREATE TABLE indexed (
    session  INTEGER PRIMARY KEY,
    version  INTEGER NOT NULL,
    passages INTEGER NOT NULL,
    messages INTEGER NOT NULL,
    speakers BLOB NOT NULL
);

-- Every indexed message has at least one row, which may be empty.
CREATE TABLE passages (
    id       INTEGER PRIMARY KEY,  -- of its session and its key
    session  INTEGER NOT NULL,
    link     BLOB NOT NULL,
    position INTEGER NOT NULL,
    start    INTEGER NOT NULL,
    stop     INTEGER NOT NULL,
    role     TEXT NOT NULL,
    size     INTEGER NOT NULL,
    speaker  TEXT NOT NULL,
    is_last  INTEGER NOT NULL      -- of its message
);
CREATE INDEX passages_by_link ON passages (session, link, is_last);

-- The terms of consecutive passages of one session. See recall/segments.py.
CREATE TABLE segments (
    id            INTEGER PRIMARY KEY,
    session       INTEGER,         -- in SQLite NULL, once it is erased
    first_key     INTEGER NOT NULL,
    posting_count INTEGER NOT NULL,
    seal          INTEGER NOT NULL,
    term_filter   BLOB NOT NULL,
    dictionary    BLOB NOT NULL
);
CREATE INDEX segments_by_session ON segments (session);

-- Chunks of passage keys. Without the dictionary they reveal no term.
CREATE TABLE postings (
    id   INTEGER PRIMARY KEY,      -- of its segment and its number
    data BLOB NOT NULL
);
