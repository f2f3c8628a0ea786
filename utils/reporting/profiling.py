"""`--profile`: a trace of a few steps, to open at ui.perfetto.dev."""

from pathlib import Path

from torch.profiler import profile, schedule
from tqdm import tqdm


def step_profiler(run: Path, steps: int) -> profile:
    """Call its `step()` after each. It leaves out the first ones, which allocate and tune."""

    def write(profiler: profile) -> None:
        profiler.export_chrome_trace(str(run / "trace.json"))
        tqdm.write(f"profile: wrote {run / 'trace.json'}")

    plan = schedule(wait=0, warmup=min(5, max(0, steps - 3)), active=3, repeat=1)
    return profile(schedule=plan, on_trace_ready=write, acc_events=True)
