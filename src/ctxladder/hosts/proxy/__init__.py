"""`ctxladder serve`: an HTTP proxy that compacts requests between a client and its provider."""
