"""Drives the compiled loop from the host: stopping, callbacks, frames and progress."""

import contextlib
import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent import convergence
from tsne_init._descent.engine import Engine
from tsne_init._descent.plan import Search
from tsne_init._descent.result import TSNEResult
from tsne_init._descent.state import DescentState
from tsne_init._run import warm_start
from tsne_init._run.options import Options, ResolvedOptions, resolve_options
from tsne_init._util import inputs, progress

MAX_GROWTH = 1e6  # of a coordinate; float32 can hardly resolve the kernel's width so far out
TYPICAL_ITERATIONS = 150  # the time constant of the progress bar, in a run of unknown length


class Descent:
    """Runs descents with the same options on one P, which is prepared once."""

    def __init__(self, p: Affinities, options: Options, search: Search = "given") -> None:
        self._p, self._options, self._search = p, options, search
        self._resolved = resolve_options(options, p, search)
        self._engine = Engine(
            p, self._resolved.plan, options.kernel, options.optimizer, options.mesh
        )
        self.resident_p = self._engine.get_resident_affinities()

    @contextlib.contextmanager
    def compile_in_background(self) -> Iterator[None]:
        """Compiles the loop on another thread, since an initialization uses only one core."""
        zeros = np.zeros((self._p.n, self._options.n_components), np.float32)
        state = DescentState.create(zeros, self._options.optimizer)
        self._engine.load_state(state, 0, self._resolved.schedule, None)
        with ThreadPoolExecutor(1) as executor:
            executor.submit(self._engine.lower_loop().compile)
            yield

    def start(
        self, y0: np.ndarray, fixed: np.ndarray | None = None, *, is_warm: bool = False
    ) -> TSNEResult:
        """Runs from `y0` (n_samples, n_components). `is_warm` marks it as an earlier embedding."""
        p, options, y0 = self._p, self._options, y0.astype(np.float32)
        prepared = warm_start.prepare_initialization(
            p, self.resident_p, y0, fixed, options, self._resolved.plan, is_warm
        )
        resolved = resolve_options(
            options,
            p,
            self._search,
            is_preoptimized=prepared.is_preoptimized,
            is_coarsened=prepared.is_coarsened,
            has_fixed=fixed is not None,
        )
        initial = TSNEResult(
            embedding=prepared.y,
            kl_divergence=np.nan,
            n_iter=0,
            kl_history={},
            restart_kls=(),
            affinities=p,
            settings=resolved.settings,
            _state=[],
            source=dict(p.source or {}),
            plan=resolved.plan,
            fixed=fixed,
            frames={0: y0} if options.record_every else {},
            converged=False,
        )
        state = DescentState.create(prepared.y, options.optimizer)
        return self._iterate(initial, state, resolved, int(resolved.max_iter))

    def resume(self, previous: TSNEResult, fixed: np.ndarray | None = None) -> TSNEResult:
        """Continues a run. With the same P and options, it ends as an uninterrupted run would."""
        p, options = self._p, self._options
        mask = previous.fixed if fixed is None else fixed
        resolved = resolve_options(
            options,
            p,
            self._search,
            is_preoptimized=previous.settings.is_preoptimized,
            has_fixed=mask is not None,
        )
        state = _restore_state(previous, options)
        is_same_p = p is previous.affinities or all(
            map(np.array_equal, p.entries(), previous.affinities.entries())
        )
        is_changed = not is_same_p or resolved.settings != previous.settings or fixed is not None
        initial = dataclasses.replace(
            previous,
            affinities=p,
            settings=resolved.settings,
            source=previous.source if is_same_p else dict(p.source or {}),
            plan=resolved.plan,
            fixed=mask,
            converged=bool(previous.converged) and not is_changed,
            _measurement=None if is_changed else previous._measurement,
        )
        max_iter = int(resolved.max_iter)
        if max_iter < previous.n_iter and options.max_iter is not None:
            raise ValueError(
                f"max_iter counts from the start of the first run, so it must be at least the "
                f"result's n_iter={previous.n_iter}, got {max_iter}"
            )
        if max_iter <= previous.n_iter and options.max_iter is None:
            max_iter = previous.n_iter + max_iter * (is_changed or resolved.stops_when_converged)
        if resolved.stops_when_converged and initial.converged:
            max_iter = previous.n_iter
        return self._iterate(initial, state, resolved, max_iter)

    def _iterate(
        self, result: TSNEResult, state: DescentState, resolved: ResolvedOptions, max_iter: int
    ) -> TSNEResult:
        engine, options, first = self._engine, self._options, result.n_iter
        engine.load_state(state, first, resolved.schedule, result.fixed)
        monitor = convergence.Monitor(resolved.schedule, result._measurement, result.converged)
        history, frames = dict(result.kl_history), dict(result.frames or {})
        max_coordinate = MAX_GROWTH * max(1, float(abs(state.y).max()))
        record_every = options.record_every
        intervals = convergence.INTERVAL, options.check_every, record_every or options.check_every
        iteration, fraction_done = first, 0.0
        while True:
            previous_iteration, previous_fraction = iteration, fraction_done
            iteration = int(min(max_iter, *((iteration // i + 1) * i for i in intervals)))
            engine.advance(iteration)
            if not abs(y := engine.fetch_embedding()).max() < max_coordinate:
                raise _make_divergence_error(iteration)
            if iteration % convergence.INTERVAL == 0 and iteration > previous_iteration:
                monitor.update(engine.measure_convergence(y), iteration)
            is_last = iteration == max_iter or (resolved.stops_when_converged and monitor.converged)

            fraction_done = (iteration - first) / max(max_iter - first, 1)
            if resolved.stops_when_converged:
                fraction_done = 1 - np.exp((first - iteration) / TYPICAL_ITERATIONS)
            work = (1 if is_last else fraction_done) - previous_fraction
            progress.update_bar(progress.DESCENT_WEIGHT * work, f"iteration {iteration}")
            if record_every and (iteration % record_every == 0 or is_last):
                frames[iteration] = y.T.copy()
            if iteration % options.check_every and not is_last:
                continue

            history[iteration] = kl = engine.compute_kl()
            if not np.isfinite(kl):
                raise _make_divergence_error(iteration)
            if options.callback is None and not is_last:
                continue
            embedding, *state_arrays = engine.fetch_state().to_arrays()
            result = dataclasses.replace(
                result,
                embedding=embedding,
                kl_divergence=kl,
                n_iter=iteration,
                converged=monitor.converged,
                kl_history=dict(history),
                restart_kls=(kl,),
                frames=dict(frames),
                _state=state_arrays,
                _measurement=monitor.measurement and tuple(monitor.measurement),
            )
            if (options.callback and options.callback(result)) or is_last:
                return result


def _restore_state(result: TSNEResult, options: Options) -> DescentState:
    y = inputs.as_matrix(result.embedding, "y0").astype(np.float32)
    template = DescentState.create(y, options.optimizer)
    expected_shapes = [array.shape for array in template.to_arrays()[1:]]
    is_same_kind = result.settings.has_custom_optimizer == (options.optimizer is not None)
    if not is_same_kind or expected_shapes != [array.shape for array in result._state]:
        raise ValueError(
            "y0 is the result of another optimizer. Pass the same optimizer again, or start a new "
            "run from y0.embedding with exaggeration_iter=0"
        )
    return template.restore_arrays([y, *result._state])


def _make_divergence_error(iteration: int) -> FloatingPointError:
    return FloatingPointError(
        f"the optimizer diverged by iteration {iteration}: lower its learning rate"
    )
