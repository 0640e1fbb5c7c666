"""Solves each PDE with `batch_tonga` on fixed points in a time budget, by default in float64."""

import argparse
import dataclasses
import math
import time
from typing import Any

import jax
import numpy as np
import optax

import tonga_optax
from experiments import _cli, equations, models

EQUATIONS = ("Poisson", "heat", "Burgers", "Helmholtz")


def make_points(side_length: int, side_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a Chebyshev grid, which is densest where the error would be, and boundary points."""

    def make_nodes(count: int) -> np.ndarray:
        return (1 - np.cos(np.linspace(0, np.pi, count))) / 2

    interior = np.stack(np.meshgrid(*[make_nodes(side_length)] * 2), -1).reshape(-1, 2)
    nodes = make_nodes(2 * side_length)
    sides = [np.insert(nodes[:, None], side // 2, side % 2, axis=1) for side in range(side_count)]
    return interior, np.concatenate(sides)


def solve_equation(name: str, args: argparse.Namespace) -> _cli.TableRow:
    task = dataclasses.replace(equations.TASKS[name](), model=models.MLP((*args.widths, 1)))
    params = optax.tree.cast(task.init_params(args.seed), args.dtype)
    batch = optax.tree.cast(make_points(args.side_length, task.side_count), args.dtype)
    functions = tuple(function for function, _ in task.get_residual_groups(batch))
    optimizer = tonga_optax.batch_tonga()

    def compute_loss(params: Any) -> jax.Array:
        pairs = zip(functions, batch, strict=True)
        return sum((jax.vmap(f, (None, 0))(params, x) ** 2).sum() for f, x in pairs)  # type: ignore[return-value]

    def take_step(params: Any, state: Any) -> Any:
        updates, state = optimizer.update(
            jax.grad(compute_loss)(params), state, params, residual_fn=functions, batch=batch
        )
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    compiled_step, start = jax.jit(take_step).lower(params, state).compile(), time.perf_counter()
    while time.perf_counter() - start < args.seconds and state[0].count < args.max_steps:
        params, state = jax.block_until_ready(compiled_step(params, state))
    return {
        "equation": name,
        "dtype": args.dtype,
        "steps": str(state[0].count),
        "seconds": f"{time.perf_counter() - start:.0f}",
        "residual norm": f"{state[0].residual_norm:.1e}",
        "relative error": f"{task.compute_validation_loss(params):.1e}",
    }


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument("--equations", nargs="+", choices=EQUATIONS, default=EQUATIONS)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    parser.add_argument("--seconds", type=float, default=120.0, help="time budget of one run")
    parser.add_argument("--max-steps", type=float, default=math.inf)
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 32], help="of hidden layers")
    parser.add_argument("--side-length", type=int, default=32, help="of the grid of points")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.quick:
        args.max_steps, args.widths, args.side_length = 100, [16], 8
    with jax.enable_x64(True):
        rows = [solve_equation(name, args) for name in args.equations]
    _cli.report_table(args, f"digits-{args.dtype}", rows)


if __name__ == "__main__":
    main()
