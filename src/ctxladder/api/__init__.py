"""The interfaces to the engine: `Ladder` and `Session` for programs, and `host` for hosts."""
