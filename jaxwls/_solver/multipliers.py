"""W·r and W·X·F on heavy rows, where r and x'F are far smaller than their own rounding.

Both are forces that balance those of all other rows: X'W·r = 0, and X'W·X·F = F⁻ᵀ. The light rows'
side of that balance has no cancellation. So a first guess is corrected by what it leaves
unbalanced, which gains 14 digits in each turn. The result is exact for the rows as x'F rounded
them, as with Householder's Q.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.linalg import matmul
from .._core.masking import divide, masked_columns
from .square import invert

DIGITS_PER_TURN, MOST_TURNS = 14, 45  # enough for the whole range of float64
FAR_LIGHTER = 100  # than rows whose weights differ only by chance


class Balance(NamedTuple):
    """Some rows, in the coordinates of an inverse factor F of these and the other rows."""

    whitened: Array  # X·F, as it was rounded
    w: Array  # (..., n, 1)
    other_gram: Array  # F'(X'WX + Λ)F of the others
    correction: Array  # the inverse of the Gram matrix of all, which is nearly the identity
    weighted: Array  # W·X·F
    turns: Array

    def balanced(self, forces: Array, goal: Array) -> Array:
        def turn(_: Array, forces: Array) -> Array:
            return forces + matmul(self.weighted, goal - matmul(self.whitened.mT, forces))

        # One more, as XLA may compute a residual twice for the guess, with two roundings.
        return lax.fori_loop(0, self.turns + 1, turn, forces)

    def weighted_factor(self, true_weights: Array) -> Array:
        """`weighted`, but as it was where a row is far lighter than those that make a column.

        Nothing cancels there, and the correction would only spread the heavy rows' rounding.
        """
        true_weights, shares = true_weights[..., None], divide(self.weighted**2, self.w)
        is_lighter = true_weights * FAR_LIGHTER < (shares * true_weights).sum(-2, keepdims=True)
        return jnp.where(is_lighter, self.w * self.whitened, self.weighted)

    def weighted_residuals(self, residuals: Array, other_score: Array) -> Array:
        """W·r, from r as it was rounded and from F' times the score of the other rows."""
        step = matmul(self.correction, matmul(self.whitened.mT, self.w * residuals) + other_score)
        guess = self.w * (residuals - matmul(self.whitened, step))
        return self.balanced(guess, matmul(self.other_gram, step) - other_score)


def balance(X: Array, w: Array, F: Array, other_gram: Array, digits: Array) -> Balance:
    """F may have columns of zeros. The weights that matter span this many `digits`."""
    w, whitened, is_used = w[..., None], matmul(X, F), F.any(-2)
    # √W·X·F is part of an orthonormal matrix, so a larger entry is nothing but rounding.
    whitened = jnp.where(jnp.sqrt(w) * abs(whitened) < 2, whitened, 0)
    identity = jnp.eye(F.shape[-1])
    gram = matmul(whitened.mT, w * whitened) + other_gram
    correction = invert(masked_columns(is_used, gram, identity))
    goal = masked_columns(is_used, identity - matmul(other_gram, correction))
    turns = jnp.minimum(digits.max(initial=0) // DIGITS_PER_TURN, MOST_TURNS)

    def turn(_: Array, weighted: Array) -> Array:
        return weighted + matmul(weighted, goal - matmul(whitened.mT, weighted))

    guess, turns = w * matmul(whitened, correction), turns.astype(jnp.int32)
    return Balance(whitened, w, other_gram, correction, lax.fori_loop(0, turns, turn, guess), turns)
