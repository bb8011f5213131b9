"""Fault drills. The tests run a few seeds of each, and benchmarks/faults.py runs many."""
