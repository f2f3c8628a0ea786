"""The networks that `--backbone` names."""
