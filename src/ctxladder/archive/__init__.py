"""Storage for originals, plans, pins and deletions: the interfaces, and their SQLite back end."""
