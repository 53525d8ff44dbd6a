"""Decodes an image, converts it to sRGB, and resizes and cuts it for a tower."""
