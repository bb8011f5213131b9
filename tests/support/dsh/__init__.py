"""The real DeepSeek Harness in a throw-away home, with a scripted model on loopback."""
