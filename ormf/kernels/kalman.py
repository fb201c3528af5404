"""Kalman recursions for many independent series that are read at the same times.

A series is white noise plus a sum of stationary components. Each component has two states of equal variance, of
which the first is seen. `moves` is (rows, states, 2): from one row to the next, state a becomes `moves[t, a, 0]` times
itself plus `moves[t, a, 1]` times its partner, a ^ 1. The innermost loops run over the series.
"""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf


@leaf
def _sandwich(matrix: np.ndarray, move: np.ndarray, sign: float) -> None:
    """Replace each series' M by A M Aᵀ. With a `sign` of −1, A is transposed."""
    for a in range(0, len(move), 2):
        a0, a1, a2, a3 = move[a, 0], sign * move[a, 1], sign * move[a + 1, 1], move[a + 1, 0]
        for b in range(0, len(move), 2):
            b0, b1, b2, b3 = move[b, 0], sign * move[b, 1], sign * move[b + 1, 1], move[b + 1, 0]
            p, q, r, s = matrix[a, b], matrix[a, b + 1], matrix[a + 1, b], matrix[a + 1, b + 1]
            for j in range(len(p)):
                e, f = a0 * p[j] + a1 * r[j], a0 * q[j] + a1 * s[j]
                g, h = a2 * p[j] + a3 * r[j], a2 * q[j] + a3 * s[j]
                p[j], q[j], r[j], s[j] = b0 * e + b1 * f, b2 * e + b3 * f, b0 * g + b1 * h, b2 * g + b3 * h


@leaf
def _advance(states: np.ndarray, move: np.ndarray, sign: float) -> None:
    for a in range(0, len(move), 2):
        a0, a1, a2, a3 = move[a, 0], sign * move[a, 1], sign * move[a + 1, 1], move[a + 1, 0]
        first, second = states[a], states[a + 1]
        for j in range(len(first)):
            first[j], second[j] = a0 * first[j] + a1 * second[j], a2 * first[j] + a3 * second[j]


@kernel
def riccati(
    moves: np.ndarray, variances: np.ndarray, extra: np.ndarray, explained: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the states' covariances with each value, as (rows, states, series), and the value's own variance,
    as (rows, series). Both are given the rows before.

    `variances` is (1 + components, series), the white noise first. `extra` is further white noise in each reading,
    and infinite in a gap. `explained` is what earlier rows have taken off the states' covariance; it is updated."""
    (n_rows, width), size = extra.shape, moves.shape[1]
    links, predicted = np.empty((n_rows, size, width), np.float32), np.empty((n_rows, width))
    link, precision = np.empty((size, width)), np.empty(width)
    for t in range(n_rows):
        _sandwich(explained, moves[t], 1.0)
        for j in range(width):
            predicted[t, j] = variances[0, j]
        for a in range(size):
            for j in range(width):
                link[a, j] = 0.0 if a % 2 else variances[1 + a // 2, j]
            for b in range(0, size, 2):
                for j in range(width):
                    link[a, j] -= explained[a, b, j]
            for j in range(width):
                links[t, a, j] = link[a, j]
                predicted[t, j] += 0.0 if a % 2 else link[a, j]
        for j in range(width):
            precision[j] = 1 / (predicted[t, j] + extra[t, j])
        for a in range(size):
            for b in range(size):
                for j in range(width):
                    explained[a, b, j] += link[a, j] * link[b, j] * precision[j]
    return links, predicted


@kernel
def innovations(
    moves: np.ndarray, links: np.ndarray, precision: np.ndarray, values: np.ndarray, states: np.ndarray
) -> np.ndarray:
    """Return each value less its prediction from the rows before. `states`, as (states, series), are updated."""
    found, width = values.copy(), values.shape[1]
    for t in range(len(values)):
        _advance(states, moves[t], 1.0)
        for a in range(0, len(states), 2):
            for j in range(width):
                found[t, j] -= states[a, j]
        for a in range(len(states)):
            for j in range(width):
                states[a, j] += links[t, a, j] * (precision[t, j] * found[t, j])
    return found


@kernel
def solve(moves: np.ndarray, links: np.ndarray, precision: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Multiply each series by the inverse of its readings' covariance. The result is 0 in a gap."""
    states, width = np.zeros(links.shape[1:]), values.shape[1]
    found = innovations(moves, links, precision, values, states)
    states[:] = 0
    for t in range(len(values) - 1, -1, -1):
        for a in range(len(states)):
            for j in range(width):
                found[t, j] -= links[t, a, j] * states[a, j]
        for j in range(width):
            found[t, j] *= precision[t, j]
        for a in range(0, len(states), 2):
            for j in range(width):
                states[a, j] += found[t, j]
        _advance(states, moves[t], -1.0)
    return found


@kernel
def multiply(moves: np.ndarray, variances: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Multiply each series by its covariance over all rows."""
    (n_rows, width), size = values.shape, moves.shape[1]
    found, past, future = np.empty_like(values), np.zeros((size, width)), np.zeros((size, width))
    for t in range(n_rows):
        _advance(past, moves[t], 1.0)
        for j in range(width):
            found[t, j] = variances[0, j] * values[t, j]
        for a in range(0, size, 2):
            for j in range(width):
                past[a, j] += values[t, j]
                found[t, j] += variances[1 + a // 2, j] * past[a, j]
    for t in range(n_rows - 1, -1, -1):
        for a in range(0, size, 2):
            for j in range(width):
                found[t, j] += variances[1 + a // 2, j] * future[a, j]
                future[a, j] += values[t, j]
        _advance(future, moves[t], -1.0)
    return found


@kernel
def smoothed_variances(
    moves: np.ndarray, links: np.ndarray, precision: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    """Return the variance of each value without its `extra` noise, given all rows (Durbin and Koopman's N)."""
    n_rows, size, width = links.shape
    found, later = np.empty((n_rows, width)), np.zeros((size, size, width))
    pulled, energy = np.empty((size, width)), np.empty(width)
    for t in range(n_rows - 1, -1, -1):
        pulled[:], energy[:] = 0, 0
        for a in range(size):
            for b in range(size):
                for j in range(width):
                    pulled[a, j] += later[a, b, j] * links[t, b, j]
            for j in range(width):
                energy[j] += pulled[a, j] * links[t, a, j]
                pulled[a, j] *= precision[t, j]
        for j in range(width):
            left = 1 - predicted[t, j] * precision[t, j]
            found[t, j] = max(left * (predicted[t, j] - left * energy[j]), 0.0)
            energy[j] = precision[t, j] * (1 + precision[t, j] * energy[j]) / 2
        for a in range(size):
            for b in range(0, size, 2):
                for j in range(width):
                    change = (0.0 if a % 2 else energy[j]) - pulled[a, j]
                    later[a, b, j] += change
                    later[b, a, j] += change
        _sandwich(later, moves[t], -1.0)
    return found


@kernel
def variogram_sums(values: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """Return the numbers of pairs and the sums of their half squared differences, as (2, lags, series).

    `partners` is (lags, rows): the row that lies each lag before each, or −1."""
    sums = np.zeros((2, len(partners), values.shape[1]))
    for lag in range(len(partners)):
        for t in range(len(values)):
            if partners[lag, t] >= 0:
                now, then = values[t], values[partners[lag, t]]
                for j in range(len(now)):
                    step = now[j] - then[j]
                    sums[0, lag, j] += 1.0 if step == step else 0.0
                    sums[1, lag, j] += step * step / 2 if step == step else 0.0
    return sums
