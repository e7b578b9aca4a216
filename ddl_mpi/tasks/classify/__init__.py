"""The locality-constrained analysis classifier (SK-LADL), on one machine and across nodes."""
