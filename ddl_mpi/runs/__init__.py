"""One path from a config to a stored result, for every learner."""
