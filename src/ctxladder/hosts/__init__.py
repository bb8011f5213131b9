"""Where the engine runs for other programs. A host translates, and decides nothing."""
