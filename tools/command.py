"""The installed `shardhead` command: it runs one of the package's scripts."""

import runpy
import sys

SCRIPTS = {
    "train": "shardhead.train",
    "evaluate": "shardhead.evaluate",
    "embed": "shardhead.embed",
    "identify": "shardhead.identify",
    "export": "shardhead.export",
    "prepare": "shardhead.tools.prepare",
    "audit": "shardhead.tools.audit",
    "cluster": "shardhead.tools.cluster",
    "compare": "shardhead.tools.compare",
}


def main() -> None:
    usage = f"usage: shardhead {'|'.join(SCRIPTS)} [flags]; add --help to any of them for its flags"
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(usage)
        return
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        sys.exit(usage)
    runpy.run_module(SCRIPTS[sys.argv.pop(1)], run_name="__main__", alter_sys=True)  # as python -m does
