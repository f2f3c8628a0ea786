"""The installed `shardhead` command: it runs one of the checkout's scripts."""

import runpy
import sys
from pathlib import Path

SCRIPTS = ("train", "evaluate", "embed", "export", "prepare", "audit")  # each lies at the top, or in tools/


def main() -> None:
    usage = f"usage: shardhead {'|'.join(SCRIPTS)} [flags]; add --help to any of them for its flags"
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(usage)
        return
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        sys.exit(usage)
    root = Path(__file__).resolve().parents[1]
    sys.path.insert(0, str(root))  # first, so that `utils` and `data` are ours in any folder, and in spawned workers
    script = f"{sys.argv.pop(1)}.py"
    runpy.run_path(str(root / script if (root / script).exists() else root / "tools" / script), run_name="__main__")
