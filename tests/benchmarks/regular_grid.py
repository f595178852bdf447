"""Regular grids of elements, sized for a loss: the baselines for banks. Written with NumPy alone."""

import math

import numpy as np

from tests.stacking.twin import in_plane
from tests.synthetic import kepler_offset


class GridCoverage:
    """The share of some orbits that a grid misses. Counts are in the order of ``search``'s ``grid``."""

    def __init__(self, maps, orbits, sma_au, mass, parallax, loss):
        dates = np.array([m.epoch_mjd for m in maps])
        self.unit = maps[0].fwhm_mas / np.sqrt(2 * np.log(2))
        self.ends = maps[0].seen_range_mas() / self.unit
        true = np.array([[complex(*kepler_offset(elements, mjd)[::-1]) for mjd in dates] for elements in orbits])
        self.true = true[self.seen(true / self.unit).any(axis=1)] / self.unit
        self.years, self.sma_au, self.mass, self.parallax = (dates - dates.mean()) / 365.2569, sma_au, mass, parallax
        self.loss = loss

    def seen(self, place):
        return (abs(place) > self.ends[0]) & (abs(place) < self.ends[1])

    def missed(self, counts):
        sma, ecc, inc, aop, _, tau, mass = ((np.arange(count) + 0.5) / count for count in counts)
        sma = self.sma_au[0] + sma * np.ptp(self.sma_au)
        mass = self.mass[0] * np.exp((5 * mass - 2.5) * self.mass[1] / self.mass[0])
        sma, ecc, tau, mass = (v.reshape(-1, 1) for v in np.meshgrid(sma, 0.95 * ecc, tau, mass))
        shapes = sma * self.parallax / self.unit * in_plane(tau + self.years / np.sqrt(sma**3 / mass), ecc)
        inc, aop = (np.pi * v.ravel() for v in np.meshgrid(inc, aop))
        views = np.cos(inc / 2) ** 2 * np.exp(1j * aop), np.sin(inc / 2) ** 2 * np.exp(-1j * aop)
        shapes = shapes.astype(np.complex64)
        sums = shapes, shapes.conj(), abs(shapes) ** 2, shapes**2
        return np.mean([not self._covers(true, sums, views, 2 * np.pi / counts[4]) for true in self.true])

    def _covers(self, true, sums, views, step):
        """A track is ``u * shape + v * conj(shape)``. Shapes go in order of how well any such ``u`` and ``v`` fit."""
        seen = self.seen(true)
        true = true.astype(np.complex64)
        weight, reach = np.float32(seen / seen.sum()), -1.5 * np.log1p(-self.loss)
        q, p, power, square = (part @ vector for part, vector in zip(sums, [weight * true] * 2 + [weight] * 2))  # noqa: B905
        total, big = weight @ abs(true) ** 2, abs(square)
        turned = p.conj() * q * square.conj()
        fitted = (power * (abs(p) ** 2 + abs(q) ** 2) - 2 * turned.real) / (power**2 - big**2).clip(min=1e-9)
        length = np.maximum(np.sqrt(total) - np.sqrt(power), 0) ** 2  # no view makes a shape larger
        floor = np.maximum((total - fitted) * (big < 0.99 * power), length)  # the fit is unstable for a straight line
        order = np.flatnonzero(floor < reach)
        order = order[np.argsort(floor[order])]
        u, v = views
        for some in np.array_split(order, 1 + len(order) // 64):
            cross = p[some, None] * u.conj() + q[some, None] * v.conj()
            size = power[some, None] * (abs(u) ** 2 + abs(v) ** 2) + 2 * (square[some, None] * u * v.conj()).real
            shape, view = np.nonzero(total + size - 2 * abs(cross) < reach)
            node = np.exp(1j * step * (np.floor(np.angle(cross[shape, view]) / step) + 0.5))
            tried = node[:, None] * (u[view, None] * sums[0][some[shape]] + v[view, None] * sums[1][some[shape]])
            counted = self.seen(tried)
            signal = np.sum(seen * counted * np.exp(-(abs(tried - true) ** 2)), axis=1)
            if np.any(signal > (1 - self.loss) * np.sqrt(seen.sum() * counted.sum(axis=1).clip(min=1))):
                return True
        return False


def tuned_grid(coverage, missed, counts):
    """The best counts that a patient search finds, with the very orbits on which they are judged.

    The axis that pays best is refined until the orbits are covered; then axes are coarsened while they still are.
    """

    def changed(counts, axis, factor):
        step = math.ceil if factor > 1 else math.floor
        return tuple(max(1, step(n * factor)) if k == axis else n for k, n in enumerate(counts))

    axes, share = range(7 if coverage.mass[1] else 6), coverage.missed(counts)
    while share > missed:
        trials = [changed(counts, axis, 1.5) for axis in axes]
        shares = np.array([coverage.missed(trial) for trial in trials])
        gains = np.log((share + 1e-3) / (shares + 1e-3)) / np.log([math.prod(t) / math.prod(counts) for t in trials])
        counts, share = trials[gains.argmax()], shares[gains.argmax()]
    for axis in np.argsort(counts)[::-1]:
        while counts[axis] > 1 and coverage.missed(trial := changed(counts, axis, 0.85)) <= missed:
            counts = trial
    return counts
