"""`ctxladder run`: a coding agent behind a private proxy."""

DEFAULT_MODE = "economy"  # measured by benchmarks/clients.py
