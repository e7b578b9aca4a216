"""Inpainting, denoising and fusion of pictures."""
