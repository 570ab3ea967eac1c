"""Holds the prover to its word: where it says that threads race in a launch, the checker must see a race in it."""

import ast
import math
import re

import rutile
from tests.safety.prover import race_generator
from tests.safety.prover.comparison import Launch, Result, run
from tests.support import verdicts

_EXAMPLE = re.compile(r"for example with grid (\(.*?\)), block (\(.*?\))(.*)")
_MAX_THREADS = 4096


def _example(kernel, error):
    """Gives the launch in a refusal, unless the race may need other data or longer arrays than the trial has."""
    grid, block, rest = _EXAMPLE.search(error).groups()
    grid, block, given = ast.literal_eval(grid), ast.literal_eval(block), dict(re.findall(r"(\w+) = (\d+)", rest))
    indices = map(int, re.findall(r"(?:reads|writes) (?:`\w+\[|element )(\d+)", error))
    needs_data = {"table", "view", "matrix", "reals"} & set(kernel.parameters)
    if needs_data or math.prod(grid + block) > _MAX_THREADS or max(indices, default=0) > 1000:
        return None
    return Launch(grid, block, *(int(given.get(name, 0)) for name in "nmw"), layout=1)


def check_claims(kernels):
    """Yields the `Result` of each kernel, given them by their seeds. A claim that is checked counts as a launch."""
    found = verdicts(race_generator.source(kernels.values()))
    claimed = {seed: kernel for seed, kernel in kernels.items() if "threads race" in found[kernel.name].summary}
    unsafe = rutile.compile(race_generator.source(claimed.values(), unsafe=True), check=True)
    for seed, kernel in kernels.items():
        result = Result(seed, is_accepted=not found[kernel.name].error)
        if seed in claimed and (launch := _example(kernel, found[kernel.name].error)):
            end, _ = run(unsafe[kernel.name], kernel.parameters, launch, False)
            difference = f"the prover saw a race, and the checker none, in {launch}" if end == "success" else ""
            result = result._replace(launches=1, panics=end == "a panic", difference=difference)
        yield result
