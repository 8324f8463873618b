"""Two kinds of surface of a 2D or 3D mask, and the distances between surfaces.

A surface is a sorted list of grid points. Nearest neighbours come from a k-d tree, so the cost follows the
size of the surfaces and not of the image.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

import numpy as np
from scipy.spatial import KDTree

Spacing = Sequence[float]

BLOCK_CORNERS = tuple(product((0, 1), repeat=3))
NSD_EPSILON = 1e-8
CELL_WIDTH = 4
SLACK_MM = 1e-6


@dataclass(frozen=True)
class Surface:
    grid: tuple[int, ...]
    spacing_mm: Spacing
    points: np.ndarray
    """Ascending row-major indices into `grid`."""
    voxels: np.ndarray
    """For each point, the row-major index of a foreground voxel that it lies on."""
    weights: np.ndarray

    @cached_property
    def indices(self) -> tuple[np.ndarray, ...]:
        """Along each axis."""
        rest, later_axes = self.points, []
        for length in self.grid[:0:-1]:
            rest, along = np.divmod(rest, length)
            later_axes.append(along)
        return rest, *later_axes[::-1]

    def part(self, chosen: np.ndarray) -> "Surface":
        return Surface(
            self.grid, self.spacing_mm, self.points[chosen], self.voxels[chosen], self.weights[chosen]
        )


def voxel_surface(mask: np.ndarray, spacing_mm: Spacing) -> Surface:
    """The voxels with background among their face neighbours, each of weight 1."""
    middle = (slice(1, -1),) * mask.ndim
    inner = mask[middle].copy()
    for axis, side in product(range(mask.ndim), (slice(None, -2), slice(2, None))):
        inner &= mask[*middle[:axis], side, *middle[axis + 1 :]]
    shell = mask.copy()
    shell[middle] ^= inner
    points = np.flatnonzero(shell)
    return Surface(mask.shape, spacing_mm, points, points, np.ones(len(points)))


def corner_surface(mask: np.ndarray, spacing_mm: Spacing) -> Surface:
    """The 2x2x2 blocks that are neither full nor empty, weighted by their marching-cubes area.

    In 2D they are 2x2 blocks, weighted by the length of their contour.
    """
    corners = np.array(list(product((0, 1), repeat=mask.ndim)))
    codes = np.pad(mask, 1).view(np.uint8)  # in the end, bit n of a block's code is its voxel corners[n]
    for axis in range(mask.ndim):
        before = (slice(None),) * axis
        bit_step = 2 ** (mask.ndim - 1 - axis)
        codes = codes[*before, :-1] + codes[*before, 1:] * np.uint8(1 << bit_step)
    full = 2 ** len(corners) - 1
    points = np.flatnonzero((codes != 0) & (codes != full))
    point_codes = codes.ravel()[points]
    lowest_bit = np.bitwise_count((point_codes - 1) & ~point_codes)
    voxels = np.array(np.unravel_index(points, codes.shape)) + corners.T[:, lowest_bit] - 1
    flat_voxels = np.ravel_multi_index(tuple(voxels), mask.shape)
    weights = block_areas_mm2(spacing_mm) if mask.ndim == 3 else _block_lengths(spacing_mm)
    return Surface(codes.shape, spacing_mm, points, flat_voxels, weights[point_codes])


def _block_lengths(spacing: Spacing) -> np.ndarray:
    """For each code of a 2x2 block."""
    across_corner = math.hypot(*spacing) / 2
    lengths = np.full(16, across_corner)
    lengths[[0b0011, 0b1100]] = spacing[1]
    lengths[[0b0101, 0b1010]] = spacing[0]
    lengths[[0b0110, 0b1001]] = 2 * across_corner
    return lengths


@cache
def _block_pieces() -> np.ndarray:
    """Each block code's area, as multiples of (D, F0, F1, F2, E0, E1, E2). Shape (256, 7).

    Fk is the voxel's face across axis k, D² = F0² + F1² + F2², and Ek² = D² - Fk².
    """
    table = np.zeros((256, 7))
    for code in range(256):
        minority = code if code.bit_count() <= 4 else 255 - code
        pieces: list[set[int]] = []
        for corner in (n for n in range(8) if minority >> n & 1):
            joined = [piece for piece in pieces if any((corner ^ n).bit_count() == 1 for n in piece)]
            pieces = [piece for piece in pieces if piece not in joined] + [{corner}.union(*joined)]
        for piece in pieces:
            table[code] += _piece_area(np.array([BLOCK_CORNERS[n] for n in piece]))
    return table


def _piece_area(voxels: np.ndarray) -> np.ndarray:
    # How many voxels lie on the emptier side of each axis tells the shapes apart.
    split = np.minimum(voxels.sum(axis=0), len(voxels) - voxels.sum(axis=0))
    flat, none = (split == 0).astype(float), np.zeros(3)
    if len(voxels) == 1:
        return np.r_[1 / 8, none, none]
    if len(voxels) == 2:
        return np.r_[0, none, split / 2]
    if len(voxels) == 3:
        return np.r_[3 / 8, flat / 2, none]
    if flat.any():  # a square
        return np.r_[0, flat, none]
    if split.max() == 1:  # one voxel adjoins the other three
        return np.r_[3 / 4, none, none]
    return np.r_[1 / 2, none, (split == 1) / 4]  # a twisted chain, whose middle step splits it in halves


def block_areas_mm2(spacing_mm: Spacing) -> np.ndarray:
    faces = math.prod(spacing_mm) / np.array(spacing_mm)
    total = (faces**2).sum()
    return _block_pieces() @ np.r_[np.sqrt(total), faces, np.sqrt(total - faces**2)]


def _adjoining_distances_mm(source: Surface, target: Surface) -> np.ndarray:
    """For points on the target or one shortest step from it, which most are; infinite for the others."""
    is_target = np.zeros(math.prod(target.grid), dtype=bool)
    is_target[target.points] = True
    step_mm, beside = min(source.spacing_mm), np.zeros(len(source.points), dtype=bool)
    for axis in np.flatnonzero(np.array(source.spacing_mm) == step_mm):
        stride, along = math.prod(source.grid[axis + 1 :]), source.indices[axis]
        beside |= is_target[source.points - stride * (along > 0)]
        beside |= is_target[source.points + stride * (along < source.grid[axis] - 1)]
    return np.where(is_target[source.points], 0, np.where(beside, step_mm, np.inf))


def _distances_mm(
    source: Surface, target: Surface, *, farthest_weight: float = math.inf, reach_mm: float = math.inf
) -> np.ndarray:
    """From each point of `source` to the nearest point of `target`, which must not be empty.

    Exact within `reach_mm`, for the farthest points up to `farthest_weight`. The rest may be overestimated,
    but never by enough to get among those.
    """
    distances = _adjoining_distances_mm(source, target)
    apart = np.isinf(distances)
    if not apart.any():
        return distances
    targets = np.column_stack(target.indices) * target.spacing_mm
    tree = KDTree(targets, leafsize=32, balanced_tree=False, compact_nodes=False)
    indices, weights = [along[apart] for along in source.indices], source.weights[apart]
    positions = np.column_stack(indices) * source.spacing_mm
    if weights.sum() <= 2 * farthest_weight:
        distances[apart] = tree.query(positions, distance_upper_bound=reach_mm + SLACK_MM)[0]
        return distances

    # One search for each small cell finds a target that is near, if not nearest, to all of its points.
    cells = np.ravel_multi_index([along // CELL_WIDTH for along in indices], source.grid)
    _, scouts, cell_of = np.unique(cells, return_index=True, return_inverse=True)
    offsets = positions - targets[tree.query(positions[scouts])[1]][cell_of]
    found = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
    # Measure those that seem farthest, and then all that might still outdo them.
    first = found >= _cutoff(found, weights, 1.5 * farthest_weight)
    found[first] = tree.query(positions[first])[0]
    second = ~first & (found > _cutoff(found[first], weights[first], farthest_weight))
    found[second] = tree.query(positions[second])[0]
    distances[apart] = found
    return distances


def _cutoff(distances: np.ndarray, weights: np.ndarray, weight: float) -> float:
    """The largest distance that points of this much weight reach."""
    order = np.argsort(-distances)
    return distances[order[np.searchsorted(np.cumsum(weights[order]), weight)]]


def distances_for_hd95(first: Surface, second: Surface) -> list[np.ndarray]:
    """In each direction. They are exact up to the shortest step, and among the farthest 5% of both."""
    tail = 0.05 * (len(first.points) + len(second.points)) + 2
    return [_distances_mm(*pair, farthest_weight=tail) for pair in ((first, second), (second, first))]


def pooled_hd95_and_maximum_mm(first: Surface, second: Surface) -> tuple[float, float]:
    """The 95th percentile and the largest of the distances in both directions, taken as one list."""
    pooled = np.concatenate(distances_for_hd95(first, second))
    return float(np.percentile(pooled, 95)), float(pooled.max())


def weighted_hd95_mm(first: Surface, second: Surface) -> float:
    """The larger of the two directed distances that cover 95% of a surface's weight."""

    def directed(source: Surface, target: Surface) -> float:
        tail = 0.05 * source.weights.sum() + source.weights.max()
        distances = _distances_mm(source, target, farthest_weight=tail)
        order = np.argsort(distances)
        weights = source.weights[order]
        return float(distances[order[np.searchsorted(np.cumsum(weights) / weights.sum(), 0.95)]])

    return max(directed(first, second), directed(second, first))


def surface_dice(first: Surface, second: Surface, tolerances_mm: tuple[float, ...]) -> list[float]:
    """The 2024 NSD at each tolerance: the mean of the two shares of surface voxels that lie within it."""
    reach = max(tolerances_mm)
    both = _distances_mm(first, second, reach_mm=reach), _distances_mm(second, first, reach_mm=reach)
    return [sum(float(np.mean(one <= limit)) for one in both) / (2 + NSD_EPSILON) for limit in tolerances_mm]


def weighted_surface_dice(first: Surface, second: Surface, tolerance: float) -> float:
    """The share of both surfaces' weight that lies within `tolerance` of the other (Nikolov et al.)."""

    def weight_near(source: Surface, target: Surface) -> float:
        distances = _distances_mm(source, target, reach_mm=tolerance)
        return float(source.weights[distances <= tolerance + SLACK_MM].sum())

    total = float(first.weights.sum() + second.weights.sum())
    return (weight_near(first, second) + weight_near(second, first)) / total
