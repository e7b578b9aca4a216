"""The tests start the program in the same way as the benchmarks."""

from benchmarks.program import PATH, ROOT, Program, ranks_of, wait_for

__all__ = ["PATH", "ROOT", "Program", "ranks_of", "wait_for"]
