"""Tests the prover and the compiler against the checker and the GPU, on generated SIMT kernels.

`python -m tests.safety.prover.trial FIRST COUNT --workers 16 --seconds 200` tries the kernels of COUNT seeds. It
prints its counts after each batch, and exits with 1 if there was a difference, or with 2 if there was none but time ran
out. `python -m tests.safety.prover.trial SEED 1 --show` prints a kernel.
"""

import argparse
import concurrent.futures
import json
import os
import signal
import subprocess
import sys
import time

from tests.safety.prover import race_generator
from tests.safety.prover.claims import check_claims
from tests.safety.prover.comparison import Result, compare
from tests.safety.prover.hazard_generator import generate


def run_batch(seeds, deadline, flags):
    """Gives the results of as many seeds as there is time for. They run in a process of their own, which may crash."""
    if (seconds := deadline - time.monotonic()) <= 0:
        return []
    command = [sys.executable, "-m", __spec__.name, str(seeds.start), str(len(seeds)), "--worker", *flags]
    environment = {**os.environ, "RUTILE_CPU_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as worker:
        try:
            output, errors = worker.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            worker.kill()
            output, errors = worker.communicate()
            return _parse(output)
    results = _parse(output)
    if len(results) == len(seeds):
        return results
    if not results and len(seeds) > 1:  # Any of the kernels may have stopped the compiler.
        middle = len(seeds) // 2
        return run_batch(seeds[:middle], deadline, flags) + run_batch(seeds[middle:], deadline, flags)
    cause = signal.strsignal(-worker.returncode) if worker.returncode < 0 else errors.strip()[-600:]
    results.append(Result(seeds[len(results)], difference=f"a crash: {cause}"))
    return results + (run_batch(seeds[len(results) :], deadline, flags) if len(results) < len(seeds) else [])


def _parse(output):
    return [Result(*json.loads(line)) for line in output.splitlines() if line.endswith("]")]


def summary(results, started):
    failed = sorted(result.seed for result in results if result.difference)
    return (
        f"{len(results)} generated, {sum(result.is_accepted for result in results)} accepted, "
        f"{sum(result.launches for result in results)} launches ({sum(result.panics for result in results)} panicked), "
        f"{len(failed)} differences {failed}; {time.monotonic() - started:.0f} s"
    )


def run_trial(seeds, workers, seconds, batch, flags):
    """Runs the seeds in batches, prints the counts after each, and returns the exit status."""
    started, results = time.monotonic(), []
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        batches = (seeds[start : start + batch] for start in range(0, len(seeds), batch))
        for finished in concurrent.futures.as_completed(
            [pool.submit(run_batch, each, started + seconds, flags) for each in batches]
        ):
            for result in finished.result():
                results.append(result)
                if result.difference:
                    print(f"seed {result.seed}: {result.difference}")
            if finished.result():
                print(summary(results, started), flush=True)
    if len(results) < len(seeds):
        print(f"time ran out before {len(seeds) - len(results)} of the seeds")
    if any(result.difference for result in results):
        return 1
    return 2 if len(results) < len(seeds) else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="processes to run at once")
    parser.add_argument("--seconds", type=float, default=3600, help="when to stop")
    parser.add_argument("--batch", type=int, default=40, help="the kernels in one source")
    parser.add_argument("--claims", action="store_true", help="check the races that the prover reports instead")
    parser.add_argument("--show", action="store_true", help="print the kernels' source instead")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.show:
        print(race_generator.source(map(generate, seeds)))
    elif options.worker:
        for result in (check_claims if options.claims else compare)({seed: generate(seed) for seed in seeds}):
            print(json.dumps(result), flush=True)
    else:
        sys.exit(run_trial(seeds, options.workers, options.seconds, options.batch, ["--claims"] * options.claims))


if __name__ == "__main__":
    main()
