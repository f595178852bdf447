"""The sum of shapes and point sources whose removal from the frames leaves the least in the S/N map.

Shapes are added one at a time, as in multi-scale CLEAN. Each passes through the
method, so its self-subtraction is part of the fit, and none may be negative. The frames less the whole sum pass through
again every few steps, since a method that learns from a bright disc responds to it far from linearly.
"""

import cmath
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import fft, linalg, optimize

from diffhci.core.progress import track
from diffhci.detection.extended.light import FittedLight, clump_flux, on_grid, wide_grid, within_beam
from diffhci.detection.extended.shapes import Shape, ShapeFilter
from diffhci.detection.extended.whitening import MapNoise
from diffhci.detection.fitted_model import AbstractFittedModel
from diffhci.detection.sources import Sources, apart_from, peak_offset
from diffhci.scene.disc import Disc

_TRIED_SNR = 4.0  # noise reaches this among the shapes of a small field, so nothing fainter is worth a pass
# The fall in chi-squared that pays for a point source, and for a shape, whose size and angle were also free.
_POINT_COST, _SHAPE_COST = 20.0, 28.0
_FIRST_COST = 12.0  # is paid once more for having any shape at all, since most fields have none
_PROBE_SNR = 5.0  # of the light by which a response is measured, before losses
_RIVAL = 0.7  # the filter ignores self-subtraction, so a part with this share of the best S/N may yet fit better
# These bound the time: the proposals in all, those that may fail in a row, and the steps of each iteration.
_MOST_PROPOSALS, _PATIENCE, _STEPS = 50, 3, 6
_DAMPING = 1e-3  # of each amount's own information: it holds back combinations of shapes that cancel


class Point(NamedTuple):
    """A point source among the shapes, which may be a planet or a clump."""

    east_mas: float
    north_mas: float


def _key(part: Shape | Point) -> tuple[float, ...]:
    return dataclasses.astuple(part) if isinstance(part, Disc) else part


class Decomposition:
    """A fit in progress to the frames of one fitted model, which starts from its sources and from earlier shapes.

    It keeps maps and images alone, and no copy of the frames.

    Attributes:
        grid: That of the shapes' images, which is a little wider than the map's.
        parts: The shapes and points that have been tried.
        fluxes: The flux of each.
        responses: The raw S/N map of each, at unit flux.
        left: The raw S/N map of the frames less all of them.
    """

    def __init__(self, model: AbstractFittedModel, earlier: FittedLight | None) -> None:
        """Take a ``model`` whose frames lack the ``earlier`` light already."""
        self.model, field, fwhm_mas = model, model.field, model.field.response.fwhm_mas
        self.grid = wide_grid(field)
        shapes, fluxes = (earlier.shapes, earlier.fluxes) if earlier else ([], [])
        self.parts: list[Shape | Point] = [*shapes, *(Point(*at) for at in model.sources[:, 1:].tolist())]
        self.fluxes, self._images = np.r_[fluxes, model.sources[:, 0]], list(map(self._image_of, self.parts))
        self._seen, self._earlier = field.seen & np.isfinite(model.a), self.image
        self._removed, self._gone = self.fluxes, (self.points, self.image)
        self.left = self._exact = self._first = self._snr_less(*self._gone)
        self._tried: set[tuple[float, ...]] = set()
        self._template_error = model.template_error(model.sources, np.ones(1))
        self.noise = MapNoise.of(model, self._scatter())
        self._filter = ShapeFilter(self.noise, field.grid, fwhm_mas)
        self.responses = np.float32(
            np.reshape([self._response(k) for k in range(len(self.parts))], (-1, *self.left.shape))
        )

    def fitted(self, seeds: Sequence[Shape], rivals: Sources) -> FittedLight | None:
        """Try these shapes and then others, and return those that pay, unless point sources alone do as well.

        ``rivals`` are the sources that were fitted before there was any shape. They are always among those points.
        """
        for offset_mas in apart_from(rivals, self.points, self.model.field.response.fwhm_mas / 10)[:, 1:].tolist():
            self._add(Point(*offset_mas))
        self._settle()
        for index in range(len(self.parts)):
            self._refine(index)
        self._try(list({_key(seed): seed for seed in seeds}.values()))
        if not self.image.any():
            return None
        failures = 0
        for _ in track(range(_MOST_PROPOSALS), "Fitting extended light"):
            if not (parts := self._proposals()) or (failures := 0 if self._try(parts) else failures + 1) == _PATIENCE:
                break
        self._settle()
        shapes = np.array([not isinstance(part, Point) for part in self.parts], bool)
        points, cost = self._pruned(~shapes)
        # Two planets seldom mimic the ends of a ring, so a shape that takes the place of two pays no more.
        first_cost = _FIRST_COST * (np.count_nonzero(points) < len(self.points) + 2)
        margin = cost - self._pruned(self.fluxes > 0)[1]
        return self._result(shapes, margin) if margin > first_cost and self.fluxes[shapes].any() else None

    @property
    def change(self) -> float:
        """The power of the map's change since the fit began, over that of what is left."""
        change, left = np.sum(self.noise.whitened(np.array([self.left - self._first, self.left])) ** 2, axis=1)
        return float(change / left)

    @property
    def points(self) -> Sources:
        """The flux, east and north of each point source."""
        pairs = zip(self.fluxes, self.parts, strict=True)
        return np.reshape([[flux, *part] for flux, part in pairs if flux and isinstance(part, Point)], (-1, 3))

    @property
    def image(self) -> Float[np.ndarray, "y x"]:
        """The sum of the shapes, as the flux in each pixel of ``grid``."""
        own = (flux * image for flux, image in zip(self.fluxes, self._images, strict=True) if flux)
        return np.float32(sum(own, np.zeros(self.grid.shape)))

    def _image_of(self, part: Shape | Point) -> np.ndarray:
        return np.zeros(self.grid.shape, "f4") if isinstance(part, Point) else np.asarray(part.image(self.grid), "f4")

    def _snr_less(self, points: Sources, image: np.ndarray) -> np.ndarray:
        """Return the raw S/N map of the frames less these points and this image, in place of the earlier one."""
        field, light = self.model.field, self.model.light(points)
        if (change := image - self._earlier).any():
            light += np.asarray(field.light_of(change))
        cube = field.censored(np.subtract(field.frames.data, light, out=light))
        return np.float32(self._seen * np.asarray(self.model.snr_of(cube)))

    def _scatter(self) -> np.ndarray:
        return np.hypot(self.model.scatter(np.where(self._seen, self.left, np.nan)), self._template_error)

    def _response(self, index: int) -> np.ndarray:
        """Return the raw S/N of a part at unit flux, in the frames as they last stood."""
        if not isinstance(part := self.parts[index], Point):
            return self._response_to(self._images[index])
        flux = _PROBE_SNR * self.model.at(self._scatter() / self.model.root_a, np.array(part))
        return (self._exact - self._snr_less(np.vstack([self._gone[0], [flux, *part]]), self._gone[1])) / flux

    def _response_to(self, image: np.ndarray) -> np.ndarray:
        ideal = on_grid(image, self.model.field.grid) * self.model.root_a * self.noise.weights
        power = fft.irfft2(np.abs(fft.rfft2(ideal)) ** 2 * self.noise.spectrum, ideal.shape)[0, 0]
        flux = _PROBE_SNR / np.sqrt(power)
        return (self._exact - self._snr_less(self._gone[0], self._gone[1] + flux * image)) / flux

    def _add(self, part: Shape | Point) -> None:
        self.parts, self._images = [*self.parts, part], [*self._images, self._image_of(part)]
        self.fluxes, self._removed = np.append(self.fluxes, 0.0), np.append(self._removed, 0.0)
        self.responses = np.concatenate([self.responses, np.float32(self._response(-1))[None]])

    def _solver(self) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, float]]:
        """Return a function from the free parts to the best fluxes, the chi-squared that each saves, and the rest."""
        samples = self.noise.whitened(self.responses).astype(float)
        norms, data = np.linalg.norm(samples, axis=1) + 1e-30, self.noise.whitened(self.left) + self.fluxes @ samples
        gram, pulls = samples @ samples.T / np.outer(norms, norms), samples @ data / norms

        def solve(free: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
            sizes, saved = np.zeros((2, len(free)))
            if free.any():
                root = linalg.cholesky(gram[np.ix_(free, free)] + _DAMPING * np.eye(free.sum()))
                held = (pulls + _DAMPING * self.fluxes * norms)[free]
                sizes[free] = optimize.nnls(root, linalg.solve_triangular(root, held, trans=1))[0]
            if (used := sizes > 0).any():
                saved[used] = sizes[used] ** 2 / np.diag(
                    np.linalg.inv(gram[np.ix_(used, used)] + 1e-6 * np.eye(used.sum()))
                )
            return sizes / norms, saved, float(data @ data - sizes @ (2 * pulls - gram @ sizes))

        return solve

    def _pruned(self, free: np.ndarray) -> tuple[np.ndarray, float]:
        """Drop in turn each part that does not pay its cost. Return the fluxes, and chi-squared plus costs."""
        costs = np.array([_POINT_COST if isinstance(part, Point) else _SHAPE_COST for part in self.parts])
        solve, free = self._solver(), free.copy()
        while True:
            fluxes, saved, chi2 = solve(free)
            if not np.any((profits := np.where(fluxes > 0, saved - costs, 0)) < 0):
                return fluxes, chi2 + costs @ (fluxes > 0)
            free[profits.argmin()] = False

    def _move(self, fluxes: np.ndarray) -> None:
        self.left, self.fluxes = self.left - np.tensordot(np.float32(fluxes - self.fluxes), self.responses, 1), fluxes

    def _refresh(self) -> float:
        """Pass the frames less the whole sum through the method. Return the chi-squared of the surprise."""
        self._removed, self._gone = self.fluxes, (self.points, self.image)
        self._exact = self._snr_less(*self._gone)
        miss, self.left = self.left - self._exact, self._exact
        self.noise = self.noise.with_scatter(self._scatter())
        return float(np.sum(self.noise.whitened(miss) ** 2))

    def _settle(self) -> None:
        """Solve and refresh in turn, until the prediction holds. Where it fails, the responses are measured again."""
        for _ in range(_STEPS):
            self._move(self._pruned(np.ones(len(self.parts), bool))[0])
            moved = np.abs(self.fluxes - self._removed) * np.linalg.norm(self.noise.whitened(self.responses), axis=1)
            if moved.max(initial=0) < 1 or self._refresh() < _SHAPE_COST:
                return
            for index in np.flatnonzero((moved > moved.max() / 3) & (self.fluxes > 0)).tolist():
                self.responses[index] = self._response(index)

    def _proposals(self) -> list[Shape | Point]:
        """Return the most significant blob, ring or point in what is left, with any of the other two that rival it."""
        snr, grid = self.left * self.noise.weights, self.model.field.grid
        point = Point(*peak_offset(np.where(self._seen, snr, np.nan), grid, int(snr.argmax())).tolist())
        found = [*self._filter.best(snr, self.model.root_a * self.noise.weights), (float(snr.max()), point)]
        found = [(value, part) for value, part in found if _key(part) not in self._tried]
        best = max((value for value, _ in found), default=0)
        return [part for value, part in found if value > _RIVAL * best > _RIVAL * _TRIED_SNR]

    def _try(self, parts: Sequence[Shape | Point]) -> bool:
        """Pass these parts through the method, and solve again. Return whether that did better.

        A new ring has its geometry refined before it is judged, since the nearest one that is tried may be well off.
        """
        before = self._pruned(self.fluxes > 0)[1]
        self._tried |= set(map(_key, parts))
        for part in parts:
            self._add(part)
        better = self._pruned(np.ones(len(self.parts), bool))[1] < before - 1
        for index in range(len(self.parts) - len(parts), len(self.parts)):
            self._refine(index)
        self._settle()
        return better or bool(self.fluxes[len(self.parts) - len(parts) :].any())

    def _refine(self, index: int) -> None:
        """Adjust the geometry of a part, if it is a ring that shows, by steps of Gauss and Newton."""
        free = (self.fluxes > 0) | (np.arange(len(self.parts)) == index)
        for _ in range(_STEPS):
            if not isinstance(ring := self.parts[index], Disc):
                return
            fluxes, saved, _ = self._solver()(free)
            if saved[index] < _TRIED_SNR**2 / 2:
                return
            self._move(fluxes)
            if self._refresh() > _SHAPE_COST:
                self.responses[index] = self._response(index)
            ring, gain = self._stepped(ring, fluxes[index])
            if gain < _TRIED_SNR:
                return
            self.parts[index], self._images[index] = ring, self._image_of(ring)
            self._refresh()
            self.responses[index] = self._response(index)
            if gain < _SHAPE_COST:
                return

    def _stepped(self, ring: Disc, flux: float) -> tuple[Disc, float]:
        """Return a ring after one step with all the fluxes free, and the chi-squared that this should save."""
        fwhm_mas, pericentre = self.model.field.response.fwhm_mas, cmath.rect(ring.ecc, math.radians(ring.aop_deg))
        values = np.array([*dataclasses.astuple(ring)[1:6], pericentre.real, pericentre.imag])
        share = (step_mas := max(0.3 * fwhm_mas, ring.width_mas)) / ring.radius_mas
        steps = np.array([step_mas, step_mas / 2, *[np.degrees(share)] * 2, 0.2, share / 2, share / 2])

        def ring_at(values: np.ndarray) -> Disc:
            *circular, x, y = values.tolist()
            return Disc(1.0, *circular, math.hypot(x, y), math.degrees(math.atan2(y, x)))

        pairs = ([self._image_of(ring_at(values + sign * step / 10)) for sign in (1, -1)] for step in np.diag(steps))
        slopes = [flux * self._response_to(5 * (more - less)) for more, less in pairs]
        design = self.noise.whitened(
            np.array([*slopes, *(self.responses * self.fluxes[:, None, None])[self.fluxes > 0]])
        )
        gram, pulls = design @ design.T, design @ self.noise.whitened(self.left)
        change = np.linalg.solve(gram + np.diag(1 + _DAMPING * np.diag(gram)), pulls)  # the prior is a step each way
        values += steps * change[: len(steps)] / max(np.abs(change[: len(steps)]).max() / 1.5, 1)
        lowest = [fwhm_mas, fwhm_mas / 20, 0, -np.inf, -0.9, -0.4, -0.4]
        highest = [np.inf, values[0] / 2, 89.5, np.inf, 0.9, 0.4, 0.4]
        return ring_at(values.clip(lowest, highest)), float(pulls @ change)

    def _result(self, shapes: np.ndarray, margin: float) -> FittedLight:
        """Return the shapes that are in use. Their errors leave the fluxes of the point sources free too."""
        used, field = self.fluxes > 0, self.model.field
        samples = self.noise.whitened(self.responses[used]) * self.fluxes[used, None]
        values, vectors = np.linalg.eigh(samples @ samples.T + np.eye(used.sum()))  # no flux is far more than doubled
        deviations = (self.fluxes[used, None] * vectors / np.sqrt(values))[shapes[used]].T
        (kept,) = np.nonzero(used & shapes)
        images, fwhm_px = np.array([self._images[k] for k in kept]), field.response.fwhm_mas / self.grid.pixel_scale_mas
        beams = on_grid(within_beam(images, fwhm_px), field.grid)
        errors = (np.linalg.norm(np.tensordot(deviations, own, 1), axis=0) for own in (beams, self.responses[kept]))
        parts: list[Any] = [self.parts[k] for k in kept]
        in_beam = np.tensordot(self.fluxes[kept], beams, 1)
        return FittedLight(
            parts, self.fluxes[kept], self.image, in_beam, clump_flux(in_beam, fwhm_px), *errors, margin=margin
        )
