"""An update in which each replica changes its share of the weights, and then gets the others'."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._tf import distribution, keras_internals, views
from mixedgrad._training import replicas
from mixedgrad._training.optimizer import masters
from mixedgrad._training.optimizer.sharding.shards import Shards

_Result = TypeVar("_Result")


def on_own_share(
    shards: Shards, variables: Sequence[Any], change: Callable[[], _Result]
) -> _Result:
    """In a replica: runs `change`, which writes the views of `variables`, and gathers them."""

    def run() -> _Result:
        with views.SHARES_ARE_UPDATED_IN_PLACE:
            return change()

    result = replicas.on_own_copies(run)
    pairs = [(v, division) for v in variables if (division := shards.division_of(v)) is not None]
    own = [division.share(distribution.read(v)) for v, division in pairs]
    chunks = [share[: division.chunk] for share, (_, division) in zip(own, pairs, strict=True)]
    for (variable, division), share, rows in zip(
        pairs, own, replicas.gathered(chunks), strict=True
    ):
        distribution.write(variable, division.joined(rows, share))
    return result


def clip_factors(
    shards: Shards,
    inner: keras.optimizers.Optimizer,
    updated: Sequence[Any],
    grads: Sequence[Any],
    carry: Any,
) -> list[tf.Tensor] | None:
    """What clipping by a norm multiplies each gradient by, which no share can tell alone."""
    if not (inner.clipnorm or inner.global_clipnorm):
        return None
    squares, steps = [], inner.gradient_accumulation_steps
    for variable, gradient in zip(updated, grads, strict=True):
        if gradient is None or (division := shards.division_of(variable)) is None:
            continue
        share = division.share(widen(tf.convert_to_tensor(gradient))) / (
            inner.loss_scale_factor or 1
        )
        if steps:
            held = widen(distribution.read(keras_internals.accumulator(inner, variable)))
            share = (share + held * (1 if carry is None else tf.cast(carry, held.dtype))) / steps
        own, left_over = (tf.nn.l2_loss(x) for x in tf.split(share, [division.chunk, -1]))
        squares.append(2 * tf.cast(own + left_over / division.replicas, tf.float32))
    (totals,) = replicas.summed([tf.stack(squares)])
    limit = inner.clipnorm or inner.global_clipnorm
    norms = tf.sqrt(totals if inner.clipnorm else tf.reduce_sum(totals) * tf.ones_like(totals))
    return tf.unstack(limit / tf.maximum(norms, limit))


@contextlib.contextmanager
def clipping_by(
    inner: keras.optimizers.Optimizer, factors: list[tf.Tensor] | None
) -> Iterator[None]:
    def clipped(grads: Sequence[Any]) -> list[tf.Tensor]:
        pairs = zip(map(tf.convert_to_tensor, grads), factors or (), strict=True)
        return [gradient * tf.cast(factor, gradient.dtype) for gradient, factor in pairs]

    with keras_internals.with_clipping(inner, clipped) if factors else contextlib.nullcontext():
        yield


def take_average(weight: keras.Variable, average: keras.Variable) -> None:
    weight.assign(average)


def between_steps(
    shards: Shards,
    master_of: masters.Masters,
    inner: keras.optimizers.Optimizer,
    variables: Sequence[Any],
    change: Callable[[keras.Variable, keras.Variable], None],
) -> None:
    """Calls `change` with what `inner` updates for each weight, and with its moving average."""

    def on_views() -> None:
        with masters.in_step(master_of, inner, shards.views_of(variables)) as updated:
            for each, average in zip(updated, keras_internals.moving_averages(inner), strict=True):
                if average is not None:
                    change(each, average)

    step = functools.partial(on_own_share, shards, variables, on_views)
    shards.run_between_steps(change, lambda: shards.strategy.run(step))
