"""Search over archived messages: query parsing, indexing, retrieval, ranking and tools."""
