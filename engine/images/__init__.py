"""From an image file to sRGB pixels."""
