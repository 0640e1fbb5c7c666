"""The Flax networks that the experiments train."""

from collections.abc import Sequence

import flax.linen as nn
import jax


class MLP(nn.Module):
    """Dense layers of the given widths, with tanh between them."""

    widths: Sequence[int]

    @nn.compact
    def __call__(self, x: jax.Array, *, return_features: bool = False) -> jax.Array:
        for width in self.widths[:-1]:
            x = nn.tanh(nn.Dense(width)(x))
        return x if return_features else nn.Dense(self.widths[-1])(x)


class ConvNet(nn.Module):
    """Two strided convolutions and two dense layers, for flat 28 x 28 images."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(-1, 28, 28, 1)
        for channels in (16, 32):
            x = nn.relu(nn.Conv(channels, (3, 3), strides=2)(x))
        return nn.Dense(10)(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


class Transformer(nn.Module):
    """A causal pre-norm transformer with learned positions."""

    vocabulary_size: int
    width: int
    depth: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        positions = self.param("positions", nn.initializers.normal(), (tokens.shape[1], self.width))
        x = nn.Embed(self.vocabulary_size, self.width)(tokens) + positions
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary_size)(nn.LayerNorm()(x))
