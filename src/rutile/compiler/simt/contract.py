"""Turns `#[launch_bounds]` and `#[launch_contract]` into launch rules."""

from __future__ import annotations

import ast
import math
import re
from dataclasses import dataclass, field

from rutile.bundle import expressions as expr
from rutile.bundle.rules import Condition, Expression, LaunchRules
from rutile.bundle.signature import Parameter
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.frontend.declarations import Declaration
from rutile.compiler.intrinsics import AXES, MAX_BLOCK
from rutile.compiler.safety.syntactic.launch_classes import LaunchAssumptions, is_one_thread_wide

_MAX_CLUSTER = 8
_KEYS = (
    "domain",
    "block",
    "coordinates",
    "dynamic_shared",
    "dynamic_shared_range",
    "dynamic_shared_alignment",
    "min_compute_capability",
    "requires",
)
_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_MIRRORED: dict[type, str] = {ast.Gt: "<", ast.GtE: "<="}


@dataclass
class Contract:
    """What a kernel's attributes declare about its launches."""

    domain: int = 3
    block: tuple[int, ...] | None = None
    max_threads: int = 1024
    min_blocks: int = 0
    shared_bytes: int = 0
    shared_alignment: int = 16
    min_arch: int = 0
    conditions: list[Condition] = field(default_factory=list)
    is_declared: bool = False
    cluster: tuple[int, ...] | None = None
    is_cooperative: bool = False

    def assumptions(self, asked: frozenset[str]) -> LaunchAssumptions:
        """Gives what the race proof may assume of a kernel that calls the intrinsics in `asked`."""
        return LaunchAssumptions(
            self.block, self.max_threads, self.domain, self.is_declared, tuple(self.conditions), asked
        )

    def rules(self) -> LaunchRules:
        return LaunchRules(
            self.block,
            self.max_threads,
            self.min_blocks,
            self.shared_bytes,
            max(self.min_arch, 90) if self.cluster else self.min_arch,
            tuple(self.conditions),
            cluster=self.cluster,
            cooperative=self.is_cooperative,
        )


def read_contract(declaration: Declaration, parameters: tuple[Parameter, ...]) -> Contract:
    """Reads a kernel's launch attributes, and refuses those that are invalid or contradict each other."""
    contract = Contract(min_blocks=declaration.min_blocks, is_cooperative=declaration.is_cooperative)
    if declaration.cluster is not None:
        contract.cluster = _cluster(declaration.cluster)
    if declaration.max_threads is not None:
        if not 1 <= declaration.max_threads <= 1024:
            raise Diagnostic(f"`#[launch_bounds]` must allow from 1 to 1024 threads, not {declaration.max_threads}")
        contract.max_threads = declaration.max_threads
    if declaration.contract is None:
        return contract

    keys = _parse(declaration.contract)
    if "domain" not in keys or (domain := _numbers(keys, "domain", 1)[0]) not in (1, 2, 3):
        raise _invalid("`domain` must be given, as 1, 2 or 3")
    contract.domain, contract.is_declared = domain, True
    if any(size != 1 for size in (contract.cluster or ())[domain:]):
        raise _invalid(f"the cluster {contract.cluster} uses an axis outside `domain = {domain}`")
    for axis in range(domain, 3):
        contract.conditions.append(
            is_one_thread_wide(axis, f"has `domain = {domain}`, so it needs a launch of one thread along {AXES[axis]}")
        )
    if "block" in keys:
        contract.block = _block(_numbers(keys, "block", 3), contract)
    elif declaration.max_threads is None:
        raise _invalid("either `block` or `#[launch_bounds]` must be given")
    if "coordinates" in keys:
        if _text(keys["coordinates"]) != "u32":
            raise _invalid("`coordinates` can only be `u32`")
        message = "has `coordinates = u32`, so it takes at most 2^32 threads along an axis"
        contract.conditions += [Condition(expr.at_most(expr.threads(axis), 1 << 32), message) for axis in range(domain)]
    _read_shared(keys, contract)
    if "min_compute_capability" in keys:
        major, minor = _numbers(keys, "min_compute_capability", 2)
        contract.min_arch = 10 * major + minor
    requires = keys.get("requires", ast.Tuple([]))
    relations = requires.elts if isinstance(requires, ast.Tuple) else [requires]
    for relation in relations:
        contract.conditions.append(Condition(_relation(relation, parameters), f"requires `{_text(relation)}`"))
    _check_index_spaces(parameters, domain)
    return contract


def _cluster(text: str) -> tuple[int, ...]:
    parts = [part.strip().removesuffix("u32") for part in text.rstrip(", ").split(",")]
    if len(parts) > 3 or not all(part.isdecimal() for part in parts):
        raise Diagnostic("write `#[cluster_launch(x[, y[, z]])]`, with integer literals")
    cluster = (*map(int, parts), 1, 1)[:3]
    if not 1 <= math.prod(cluster) <= _MAX_CLUSTER:
        raise Diagnostic(f"a cluster has from 1 to {_MAX_CLUSTER} blocks, not {cluster}")
    return cluster


def _parse(text: str) -> dict[str, ast.expr]:
    """Splits a contract into its keys and their values.

    It has the syntax of a Python call, once numbers lose their suffixes and names get a `_` that keeps them from being
    keywords. So do the numbers of a tuple's fields.
    """
    text = re.sub(r"(?<=[\d_])[ui](8|16|32|64|size)\b", "", text.replace("r#", ""))
    text = re.sub(r"\b(?=[^\W\d])|(?<=\.)\s*(?=\d)", "_", text)
    try:
        call = ast.parse(f"f({text})", mode="eval").body
    except SyntaxError:
        raise _invalid("it must be a list of `key = value`") from None
    if not isinstance(call, ast.Call) or call.args:
        raise _invalid("it must be a list of `key = value`")
    keys: dict[str, ast.expr] = {}
    for keyword in call.keywords:
        key = (keyword.arg or "")[1:]
        if key in keys or key not in _KEYS:
            raise _invalid(
                f"`{key}` is given twice" if key in keys else f"`{key}` is not one of the keys {', '.join(_KEYS)}"
            )
        keys[key] = keyword.value
    return keys


def _numbers(keys: dict[str, ast.expr], key: str, count: int) -> tuple[int, ...]:
    """Reads the value of a key as exactly `count` integer literals."""
    node = keys[key]
    parts = node.elts if isinstance(node, ast.Tuple) else [node]
    numbers = tuple(part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, int))
    if not len(numbers) == len(parts) == count:
        raise _invalid(f"`{key}` takes {'an integer literal' if count == 1 else f'{count} integer literals'}")
    return numbers


def _block(block: tuple[int, ...], contract: Contract) -> tuple[int, ...]:
    """Gives a declared block back, after checking it against the domain and the limits."""
    if any(size != 1 for size in block[contract.domain :]):
        raise _invalid(f"the block {block} uses an axis outside `domain = {contract.domain}`")
    if not 1 <= math.prod(block) <= contract.max_threads or block[2] > MAX_BLOCK[2]:
        raise _invalid(
            f"the block {block} must have from 1 to {contract.max_threads} threads, at most {MAX_BLOCK[2]} along z"
        )
    return block


def _read_shared(keys: dict[str, ast.expr], contract: Contract) -> None:
    """Adds the keys about dynamic shared memory to a contract."""
    if "dynamic_shared" in keys and "dynamic_shared_range" in keys:
        raise _invalid("give `dynamic_shared` or `dynamic_shared_range`, not both")
    least = most = _numbers(keys, "dynamic_shared", 1)[0] if "dynamic_shared" in keys else 0
    if "dynamic_shared_range" in keys:
        least, most = _numbers(keys, "dynamic_shared_range", 2)
    if least > most:
        raise _invalid("`dynamic_shared_range` is empty")
    contract.shared_bytes = least
    amount = f"from {least} to {most}" if least < most else f"exactly {least}"
    test = expr.all_of(expr.at_most(least, expr.shared_bytes()), expr.at_most(expr.shared_bytes(), most))
    contract.conditions.append(Condition(test, f"takes {amount} bytes of dynamic shared memory, by its contract"))
    if "dynamic_shared_alignment" in keys:
        contract.shared_alignment = _numbers(keys, "dynamic_shared_alignment", 1)[0]
        if contract.shared_alignment.bit_count() != 1:
            raise _invalid("`dynamic_shared_alignment` must be a power of two")


def _relation(node: ast.expr, parameters: tuple[Parameter, ...]) -> Expression:
    """Turns one comparison in `requires` into a launch expression."""
    if not isinstance(node, ast.Compare) or len(node.ops) != 1 or type(node.ops[0]) not in {**_OPERATORS, **_MIRRORED}:
        raise _invalid(f"`{_text(node)}` in `requires` is not one comparison")
    sides, kind = [_size(side, parameters) for side in (node.left, node.comparators[0])], type(node.ops[0])
    return expr.apply(_MIRRORED[kind], *sides[::-1]) if kind in _MIRRORED else expr.apply(_OPERATORS[kind], *sides)


def _size(node: ast.expr, parameters: tuple[Parameter, ...]) -> Expression:
    """Turns one side of a comparison into a launch expression, whose arithmetic must not overflow."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        left, right = _size(node.left, parameters), _size(node.right, parameters)
        return expr.apply("checked", expr.apply(_OPERATORS[type(node.op)], left, right))
    for parameter in parameters:
        is_slice = parameter.kind in ("slice", "rows") and parameter.access != "segments"
        if is_slice and _text(node) == f"{parameter.name}.len()":
            return expr.read(parameter.offset + 8, 8)
        if parameter.kind == "value" and parameter.layout.scalar.startswith("u") and _text(node) == parameter.name:
            return expr.read(parameter.offset, parameter.size)
    raise _invalid(f"`{_text(node)}` in `requires` is neither an unsigned parameter nor the `len()` of a slice")


def _check_index_spaces(parameters: tuple[Parameter, ...], domain: int) -> None:
    """Refuses a `DisjointSlice` whose indices have fewer axes than the domain."""
    for parameter in parameters:
        most = 2 if parameter.kind == "rows" or parameter.row_width or "RowMajorTiles" in parameter.spelling else 1
        if "DisjointSlice" in parameter.spelling and domain > most:
            raise _invalid(f"the index space of `{parameter.name}` does not fit `domain = {domain}`")


def _text(node: ast.expr) -> str:
    """Gives a part of a contract as the user wrote it, for a message."""
    return re.sub(r"\b_", "", ast.unparse(node))


def _invalid(reason: str) -> Diagnostic:
    return Diagnostic(f"invalid `#[launch_contract]`: {reason}")
