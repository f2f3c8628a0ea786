"""python export.py --help lists the flags, and tools/exporting/script.py does the work."""

from tools.exporting.script import main
from utils.errors import run_script

if __name__ == "__main__":
    run_script(main)
