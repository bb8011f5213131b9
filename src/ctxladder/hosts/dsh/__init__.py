"""The DeepSeek Harness plugin: a JavaScript bundle in `js`, and the Python child that it starts."""
