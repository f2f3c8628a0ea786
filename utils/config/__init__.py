"""The options, and how flags and recipes set them."""
