-- The tables that only SQLite has. The others are in sql/schema.sql.

-- How many bytes have been erased in `bodies` and `segments` since the file was last rebuilt.
CREATE TABLE erased (
    id         INTEGER PRIMARY KEY CHECK (id = 1),
    byte_count INTEGER NOT NULL
);
