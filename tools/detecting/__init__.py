"""Finding and aligning the faces in whole photos: --detector."""
