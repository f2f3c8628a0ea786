"""What a run shows: its plan, its progress, TensorBoard and metrics.jsonl."""
