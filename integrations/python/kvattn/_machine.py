"""What the machine offers."""

import os


def usual_threads(most: int, quota: int) -> int:
    """The threads for a program without torch: OMP_NUM_THREADS, or else the CPUs it may use."""
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if setting.isdecimal() and int(setting) > 0:
        return min(int(setting), most)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, quota)
