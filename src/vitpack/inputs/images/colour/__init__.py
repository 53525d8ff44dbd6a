"""Converts any mode, bit depth and colour space to 8-bit sRGB."""
