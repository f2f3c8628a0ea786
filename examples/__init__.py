"""One script for each common modification. Run them from the checkout's root, as python -m examples.NAME."""
