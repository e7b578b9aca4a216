"""Figures and one HTML page, from what a run or a study has stored."""
