"""python evaluate.py --help lists the flags, and tools/evaluating/script.py does the work."""

from tools.evaluating.script import main
from utils.errors import run_script

if __name__ == "__main__":
    run_script(main)
