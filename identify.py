"""python identify.py --help lists the flags, and tools/identifying/script.py does the work."""

from tools.identifying.gallery import Gallery, Match
from tools.identifying.script import main
from utils.errors import run_script

__all__ = ["Gallery", "Match", "main"]  # Gallery(load_model(checkpoint)) does this script's work inside a program

if __name__ == "__main__":
    run_script(main)
