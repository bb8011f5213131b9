"""Conversion between core types and API formats, files, usage reports and provider errors."""
