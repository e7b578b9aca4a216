"""Studies: one config run over many settings and seeds."""
