"""What a learned dictionary is for: pictures and classification."""
