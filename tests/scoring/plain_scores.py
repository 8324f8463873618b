"""The scoring rules written the slow and obvious way, sharing no code with the package."""

from itertools import product

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist

ELEMENT = ndimage.generate_binary_structure(3, 2)


def grow(mask, times):
    return ndimage.binary_dilation(mask, ELEMENT, iterations=times) if times else mask


def groups(mask, dilations):
    numbers, count = ndimage.label(grow(mask, dilations), np.ones((3, 3, 3)))
    return [mask & (numbers == number) for number in range(1, count + 1)]


def voxel_distances(first, second, spacing):
    a, b = (np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (first, second))
    matrix = cdist(a, b)
    return matrix.min(axis=1), matrix.min(axis=0)


def block_area(block, spacing):
    faces = np.prod(spacing) / np.array(spacing)
    diagonal = np.linalg.norm(faces)
    edges = np.sqrt(diagonal**2 - faces**2)
    numbers, count = ndimage.label(block if block.sum() <= 4 else ~block)
    area = 0
    for number in range(1, count + 1):
        voxels = np.argwhere(numbers == number)
        adjoining = cdist(voxels, voxels, "cityblock") == 1
        flat = [axis for axis in range(3) if len(set(voxels[:, axis])) == 1]
        if len(voxels) == 1:
            area += diagonal / 8
        elif len(voxels) == 2:
            area += edges[({0, 1, 2} - set(flat)).pop()] / 2
        elif flat:
            area += faces[flat[0]] if len(voxels) == 4 else faces[flat[0]] / 2 + 3 * diagonal / 8
        elif adjoining.sum(axis=1).max() == 3:
            area += 3 * diagonal / 4
        else:
            ends = np.flatnonzero(adjoining.sum(axis=1) == 1)
            axes = [np.abs(voxels[end] - voxels[adjoining[end]][0]).argmax() for end in ends]
            area += diagonal / 2 + edges[axes].sum() / 4
    return area


def weighted_hd95(first, second, spacing):
    known = {}

    def elements(mask):
        blocks = np.lib.stride_tricks.sliding_window_view(np.pad(mask, 1), (2, 2, 2))
        corners = np.argwhere(blocks.sum(axis=(3, 4, 5)) % 8 > 0)
        areas = []
        for block in blocks[tuple(corners.T)]:
            if block.tobytes() not in known:
                known[block.tobytes()] = block_area(block, spacing)
            areas.append(known[block.tobytes()])
        return corners * spacing, areas

    def directed(distances, areas):
        covered, total = 0, sum(areas)
        for distance, area in sorted(zip(distances, areas, strict=True)):
            covered += area
            if covered / total >= 0.95:
                return distance

    (a, a_areas), (b, b_areas) = elements(first), elements(second)
    matrix = cdist(a, b)
    return max(directed(matrix.min(axis=1), a_areas), directed(matrix.min(axis=0), b_areas))


def lesions_of(labels, regions, rules, spacing, predicted):
    found = {}
    for region, values in regions.items():
        dilations = 0 if predicted and not rules.groups_predictions else rules.dilations[region]
        found[region] = groups(np.isin(labels, values), dilations)
        if predicted and rules.groups_predictions:
            voxel = np.prod(spacing) if rules.filters_by_volume else 1
            found[region] = [each for each in found[region] if each.sum() * voxel > rules.thresholds[region]]
    merged = dict(found)
    for region, tissues in rules.merges.items():
        for tissue in tissues:
            united = {}
            for index, group in enumerate(merged[region]):
                beside = grow(group, 1)
                touched = [n for n, other in enumerate(found[tissue]) if (beside & other).any()]
                key = touched[0] if touched else -1 - index
                united[key] = united.get(key, False) | group
            merged[region] = list(united.values())
    return merged


def lesion_scores(prediction, reference, regions, rules, spacing):
    candidates = lesions_of(prediction, regions, rules, spacing, predicted=True)
    lesions = lesions_of(reference, regions, rules, spacing, predicted=False)
    penalty = rules.penalty or np.linalg.norm(reference.shape)
    tolerances = rules.nsd_tolerances_mm
    names = ["lesion_dice", "lesion_hd95", *(f"lesion_nsd_{tolerance}" for tolerance in tolerances)]
    worst, best = [0, penalty] + [0] * len(tolerances), [1, 0] + [1] * len(tolerances)
    scores = {}
    for region in set(regions) - set(rules.unreported):
        rows, matched, missed = [], set(), 0
        for lesion in lesions[region]:
            zone = grow(lesion, rules.dilations[region])
            matches = [n for n, candidate in enumerate(candidates[region]) if (candidate & zone).any()]
            matched.update(matches)
            if lesion.sum() * np.prod(spacing) <= rules.thresholds[region]:
                continue
            if not matches:
                missed += 1
                continue
            union = np.any([candidates[region][n] for n in matches], axis=0)
            there, back = voxel_distances(union, lesion, spacing)
            dice = 2 * (union & lesion).sum() / (union.sum() + lesion.sum())
            nsd = [((there <= t).mean() + (back <= t).mean()) / (2 + 1e-8) for t in tolerances]
            rows.append([dice, weighted_hd95(union, lesion, spacing), *nsd])
        false = len(candidates[region]) - len(matched)
        penalised = missed + false if rules.penalises_false else missed
        values = dict(zip(names, np.mean(rows + [worst] * penalised or [best], axis=0), strict=True))
        values |= {"lesion_tp": len(rows), "lesion_fn": missed, "lesion_fp": false}
        scores |= {(region, metric): value for metric, value in values.items()}
    return scores


def matched_scores(prediction, reference, spacing):
    """Of 2026, for a few lesions: every assignment is tried."""
    candidates, lesions = groups(prediction, 0), groups(reference, 0)

    def dice(lesion, candidate):
        return 2 * (lesion & candidate).sum() / (lesion.sum() + candidate.sum())

    options = [
        [None, *(n for n, each in enumerate(candidates) if (lesion & each).any())] for lesion in lesions
    ]
    assignments = [
        [(lesion, candidates[n]) for lesion, n in zip(lesions, picks, strict=True) if n is not None]
        for picks in product(*options)
        if all(picks.count(n) == 1 for n in picks if n is not None)
    ]
    pairs = max(assignments, key=lambda own: sum(dice(*pair) for pair in own))
    scores = {
        "all_tp": len(pairs),
        "all_fn": len(lesions) - len(pairs),
        "all_fp": len(candidates) - len(pairs),
    }
    rows = []
    for pair in pairs:
        both = voxel_distances(*pair, spacing[::-1])
        nsd = np.mean([(one <= min(spacing) + 1e-9).mean() for one in both])
        rows.append([dice(*pair), nsd, np.percentile(np.concatenate(both), 95)])
    means = np.mean(rows or [[0, 0, 373]], axis=0)
    return scores | dict(zip(("matched_dice", "matched_nsd", "matched_hd95"), means, strict=True))


def every_block():
    return [np.array(bits, dtype=bool).reshape(2, 2, 2) for bits in product((0, 1), repeat=8)]
