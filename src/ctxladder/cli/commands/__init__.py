"""One module per command. Each exports `COMMANDS`, and imports the engine only when it runs."""

MODULE_NAMES = (
    "compact",
    "compare",
    "demo",
    "dsh",
    "export",
    "forget",
    "import_logs",
    "inspect",
    "mcp",
    "migrate",
    "pin",
    "recall",
    "replay",
    "run",
    "search",
    "serve",
    "sessions",
    "show",
)
