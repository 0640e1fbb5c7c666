"""Times one optimizer update by leaf shape, and its compilation for large parameter trees."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm.auto import tqdm

import tonga_optax
from experiments import _cli, models
from experiments._timing import time_call

OPTIMIZERS: dict[str, optax.GradientTransformation] = {
    "adamw": optax.adamw(1e-3),
    "tied_tonga": tonga_optax.tied_tonga(1e-3),
    "tied_tonga(rank=16, refresh_every=4)": tonga_optax.tied_tonga(1e-3, rank=16, refresh_every=4),
    "tonga": tonga_optax.tonga(1e-3),
    "scale_by_tonga": tonga_optax.scale_by_tonga(),
}
SHAPES = [(32, 32), (100, 100), (784, 128), (1024, 1024), (4096, 2500), (50_000, 256)]
WARMUP_STEP_COUNT = 8
BASIS_SIZE = 55  # rank + refresh_every of `scale_by_tonga`


def compile_step(optimizer: optax.GradientTransformation, params: Any) -> tuple[float, Any]:
    """Returns the seconds to compile `step(grads, state, params)`, and the compiled function.

    The function returns the new state and parameters, and donates the old ones.
    """

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(grads: Any, state: Any, params: Any) -> Any:
        updates, state = optimizer.update(grads, state, params)
        return state, optax.apply_updates(params, updates)

    state = jax.eval_shape(optimizer.init, params)
    return time_call(lambda: step.lower(params, state, params).compile())


def time_optimizer(
    optimizer: optax.GradientTransformation, gradients: Sequence[Any], step_count: int
) -> tuple[float, float]:
    """Returns the seconds to compile an update, and its mean seconds over `step_count` steps.

    Cycles through `gradients`. `step_count` should be a multiple of the refresh interval.
    """
    compile_seconds, step = compile_step(optimizer, gradients[0])
    initialize = jax.jit(lambda params: (optimizer.init(params), optax.tree.zeros_like(params)))
    carry, seconds = initialize(gradients[0]), []
    for index in range(WARMUP_STEP_COUNT + step_count):
        grads = gradients[index % len(gradients)]
        step_seconds, carry = time_call(functools.partial(step, grads, *carry))
        seconds.append(step_seconds)
    return compile_seconds, float(np.mean(seconds[WARMUP_STEP_COUNT:]))


def benchmark_update(shape: tuple[int, int]) -> _cli.TableRow:
    rng = np.random.default_rng(0)
    gradients = [jnp.asarray(rng.standard_normal(shape, np.float32)) for _ in range(11)]
    seconds = {
        name: time_optimizer(optimizer, gradients, 50 if name == "scale_by_tonga" else 24)[1]
        for name, optimizer in OPTIMIZERS.items()
    }
    # The memory-bandwidth bound of `scale_by_tonga`.
    read_basis = functools.partial(jax.jit(jnp.sum), jnp.ones((BASIS_SIZE, *shape)))
    read_seconds = float(np.median([time_call(read_basis)[0] for _ in range(9)]))
    seconds["two reads of the basis"] = 2 * read_seconds
    row = {"leaf shape": f"{shape[0]:,} × {shape[1]:,}"}
    return row | {f"{name}, ms": f"{1e3 * value:.3g}" for name, value in seconds.items()}


def get_transformer_shapes(depth: int) -> Any:
    model = models.Transformer(vocabulary_size=1000, width=256, depth=depth)
    return jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32), int))


def benchmark_compilation(description: str, params: Any) -> _cli.TableRow:
    return {"parameter tree": description} | {
        f"{name} compilation, s": f"{compile_step(OPTIMIZERS[name], params)[0]:.3g}"
        for name in ("adamw", "tied_tonga")
    }


def main(argv: list[str] | None = None) -> None:
    args = _cli.create_parser(__doc__).parse_args(argv)
    shapes = SHAPES[:1] if args.quick else SHAPES
    _cli.report_table(args, "steps", [benchmark_update(s) for s in tqdm(shapes, disable=None)])
    leaves = [np.ones((32 + 4 * (i % 30), 48 + i % 30), np.float32) for i in range(300)]
    trees = (
        {"one vector": jnp.ones(32)}
        if args.quick
        else {
            "a transformer of 24 layers": get_transformer_shapes(24),
            "300 matrices of 30 shapes": leaves,
        }
    )
    _cli.report_table(args, "compiling", [benchmark_compilation(*item) for item in trees.items()])


if __name__ == "__main__":
    main()
