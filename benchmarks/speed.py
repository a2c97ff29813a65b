"""Race worldnets against SheepRL and TorchRL, on the same models, in turn, in one process.

The peers come with the `peers` extra; one that is missing is skipped.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from speed_workloads import CONTENDERS, OURS, WORKLOADS, Workload
from timing import hardware, peak_bytes, seconds, warm_allocator
from torch.utils.flop_counter import FlopCounterMode

import worldnets as wn

PRESETS = ["dreamer_v3", "dreamer_v3_2023", "dreamer_v2", "r2dreamer"]
BARS = {
    "captured": ("worldnets, one graph", "#032f66"),
    "accelerated": ("worldnets, accelerated", "#0550ae"),
    "default": ("worldnets", "#6cb0f5"),
    "sheeprl-tuned": ("SheepRL, compiled", "#57606a"),
    "sheeprl": ("SheepRL", "#b6bec7"),
    "torchrl-tuned": ("TorchRL, compiled", "#a8600f"),
    "torchrl": ("TorchRL", "#ecc48f"),
}


def matrix_rate(device, dtype):
    """The best FLOP/s of a large product or convolution; on a CPU they use different libraries."""
    n = 8192 if device == "cuda" else 1024
    x = torch.randn(n, n, device=device, dtype=dtype)
    images = x.new_ones(n // 64, 34, 34, 256).movedim(-1, 1)
    kernel = x.new_ones(128, 3, 3, 256).movedim(-1, 1)
    flops = {
        lambda: x @ x.T: 2 * n**3,
        lambda: torch.conv2d(images, kernel): 2 * len(images) * 32 * 32 * kernel.numel(),
    }
    return max(count / seconds(job, device) for job, count in flops.items() for _ in range(15))


def race(workload, names, rounds):
    """By contender: median seconds, peak bytes, and the extra seconds of building and first use."""
    jobs, first, peaks, device = {}, {}, {}, workload.device
    torch.compiler.reset()
    for name in names:
        start = time.perf_counter()
        if (job := workload.job(name)) is not None:
            jobs[name] = job
            for _ in range(4 if name == "captured" else 1):  # the fourth call captures
                seconds(job, device)
            first[name] = time.perf_counter() - start
            # Said at once, since the next contender may compile for longer than anyone waits.
            alone, peaks[name] = seconds(job, device), peak_bytes(job, device)
            figures = f"{1e3 * alone:,.1f} ms, {peaks[name] / 2**20:,.0f} MiB"
            print(f"{workload.name}, one call of {name}: {figures}", flush=True)
    turns = [{name: seconds(job, device) for name, job in jobs.items()} for _ in range(rounds)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in jobs}
    return {
        name: (medians[name], peaks[name], max(first[name] - medians[name], 0)) for name in jobs
    }


def report(workload, results, rate):
    with FlopCounterMode(display=False) as counter:
        workload.job("plain")()
    flops = counter.get_total_flops()
    best_peer = min(
        (r[0] for n, r in results.items() if n.startswith(("sheep", "torch"))), default=0
    )
    print(f"\n{WORKLOADS[workload.name]}: {flops / 1e9:,.1f} GFLOP on the plain path")
    print(f"The machine's best matrix rate: {rate / 1e9:,.0f} GFLOP/s")
    header = "median ms", "vs plain", "vs best peer", "peak MiB", "set-up s", "of that rate"
    print(" " * 15 + "".join(f"{title:>14}" for title in header))
    for name, (median, peak, setup) in results.items():
        cells = [
            f"{1e3 * median:,.1f}",
            f"{results['plain'][0] / median:.2f}x",
            f"{best_peer / median:.2f}x" if best_peer else "-",
            f"{peak / 2**20:,.0f}",
            f"{setup:.1f}",
            f"{flops / median / rate:.0%}",
        ]
        print(f"  {name:13}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def draw(table, title, path):
    from matplotlib.figure import Figure

    rows = -(-len(table) // 3)
    figure = Figure(figsize=(12, 0.5 + 2 * rows), layout="constrained")
    most_bars = max(len(results.keys() & BARS.keys()) for results in table.values())
    figure.suptitle(title, size=11)
    for i, (workload, results) in enumerate(table.items()):
        axes = figure.add_subplot(rows, min(len(table), 3), i + 1)
        names = [name for name in BARS if name in results]
        values = [results[name][0] for name in names]
        labels, colours = zip(*(BARS[name] for name in names), strict=True) if names else ((), ())
        bars = axes.barh(labels, values, color=colours)
        axes.bar_label(bars, [f"{value:.3g} s" for value in values], padding=3, size=9)
        axes.set(xticks=[], xlim=(0, 1.3 * max(values, default=1)), ylim=(most_bars - 0.5, -0.5))
        axes.set_title(WORKLOADS[workload], loc="left", size=10, weight="bold")
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", help=f"some of {', '.join(WORKLOADS)}; none means all")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", nargs="+", choices=["float32", "bfloat16"], default=["float32"], help="autocast")
    add("--preset", choices=PRESETS, default="dreamer_v3")
    add("--size", help="of a V3 preset; none means 12m, or S")
    add("--batch", type=int, default=16, help="imagination starts from batch x length states")
    add("--length", type=int, default=64, help="of a sequence")
    add("--rounds", type=int, default=5, help="timed turns, after one to warm up")
    add("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="plain always runs")
    add("--allocator", choices=["warm", "default"], default="warm", help="glibc's")
    add("--chart", type=Path, help="a picture to write, of the first dtype")
    args = parser.parse_args()
    if set(args.workloads) - set(WORKLOADS) or min(args.batch, args.length, args.rounds) < 1:
        parser.error(f"choose workloads from {list(WORKLOADS)}, and numbers of at least 1")
    if args.size and args.preset == "dreamer_v2":
        parser.error("dreamer_v2 has one size; leave out --size")
    return args


def main():
    args = parse_args()
    if args.allocator == "warm":
        warm_allocator()
    only = [x for x in args.only if x in OURS or args.preset != "r2dreamer"]  # no peer has that one
    size = args.size or {"dreamer_v2": "", "dreamer_v3_2023": "S"}.get(args.preset, "12m")
    config = getattr(wn.presets, args.preset)(*filter(None, [size]))
    names = [name for name in CONTENDERS if name == "plain" or name in only]
    model = f"{args.preset}({size}), batch {args.batch} x {args.length}"
    for dtype_name in args.dtype:
        dtype, table = getattr(torch, dtype_name), {}
        title = f"{model}, {dtype_name}, {hardware(args.device)}"
        print(f"{title}\ntorch {torch.__version__}, {args.allocator} allocator")
        for name in args.workloads or WORKLOADS:
            workload = Workload(name, config, args.batch, args.length, args.device, dtype)
            table[name] = race(workload, names, args.rounds)
            report(workload, table[name], matrix_rate(args.device, dtype))
        if args.chart and dtype_name == args.dtype[0]:
            draw(table, f"{title}. Shorter is faster.", args.chart)


if __name__ == "__main__":
    main()
