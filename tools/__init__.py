"""Scripts that work on data sets. Run one as python -m tools.NAME."""
