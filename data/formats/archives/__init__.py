"""Sets that can only be read from start to end. tools/prepare.py packs them into RecordIO."""
