"""The pieces that train.py's step and loop are made of."""
