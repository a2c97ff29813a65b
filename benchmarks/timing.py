"""The clock, the memory gauge and the name of the machine, for every benchmark."""

import itertools
import os
import platform
import re
import sys
import time
from pathlib import Path

import torch

# With these, glibc keeps freed memory, so nobody is timed on the kernel's page faults.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**35)}


def warm_allocator():
    """Start this program again under those settings, unless it has them."""
    if sys.platform == "linux" and WARM_ALLOCATOR.keys() - os.environ:
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | WARM_ALLOCATOR)


def seconds(job, device):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    job()
    wait()
    return time.perf_counter() - start


def peak_bytes(job, device):
    """The most memory that the job's tensors hold at once."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs every start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        job()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    changes = (e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
    return max(itertools.accumulate(changes, initial=0))


def cpu_name():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = found[1] if found else platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{cpu_name()}, {torch.get_num_threads()} threads"
