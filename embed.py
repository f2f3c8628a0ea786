"""python embed.py --help lists the flags, and tools/embedding/script.py does the work."""

from tools.embedding.script import main
from tools.loading.model import load_model
from utils.errors import run_script

__all__ = ["load_model", "main"]  # load_model(checkpoint).embed(images) does this script's work inside a program

if __name__ == "__main__":
    run_script(main)
