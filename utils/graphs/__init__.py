"""CUDA graphs: each stretch of one GPU's work is captured once, checked against eager code, and then replayed."""
