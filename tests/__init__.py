"""The tests. Benchmarks borrow `program.py`."""
