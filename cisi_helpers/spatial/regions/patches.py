"""Patches of a map, a baseline that classifies them, and tests on animals that were not seen."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_score, recall_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted

from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import match_names
from cisi_helpers.spatial.regions.maps import TissueMap

_LEAST_TISSUE = 0.5  # of a patch
_SCALE_TOLERANCE = 0.1


def grid_corners(tissue_map: TissueMap, size: int) -> np.ndarray:
    """The top-left (row, column) of each non-overlapping patch that is mostly tissue."""
    rows, columns = np.array(tissue_map.tissue.shape) // size
    blocks = tissue_map.tissue[: rows * size, : columns * size].reshape(rows, size, columns, size)
    return np.argwhere(blocks.mean(axis=(1, 3)) >= _LEAST_TISSUE) * size


def cut(tissue_map: TissueMap, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, ...]:
    """The values and tissue mask at these rows and columns. There is no tissue off the map."""
    height, width = tissue_map.tissue.shape
    clipped_rows, clipped_columns = rows.clip(0, height - 1), columns.clip(0, width - 1)
    index = np.ix_(clipped_rows, clipped_columns)
    on_map = np.outer(rows == clipped_rows, columns == clipped_columns)
    return tissue_map.values[index], tissue_map.tissue[index] & on_map


class PatchClassifier(BaseEstimator):
    """Remembers its training maps, and matches others to them."""

    def _remember(self, maps: Sequence[TissueMap], patch_size: int) -> list[TissueMap]:
        if unknown := [each.image for each in maps if each.diseased is None]:
            raise InputError(f"Say whether these images are diseased: {listing(unknown)}.")
        usable = [each for each in maps if patch_size > 0 and len(grid_corners(each, patch_size))]
        if len({each.diseased for each in usable}) < 2:
            raise InputError(
                f"Training needs both healthy and diseased images, with a patch of {patch_size} × "
                f"{patch_size} pixels that is half tissue. Lower patch_size if they are small."
            )
        first, self.patch_size_ = maps[0], patch_size
        self.channels_, self.pixel_size_ = first.channels, first.pixel_size
        self.quantiles_ = first.quantiles
        self.subjects_ = {each.subject for each in maps}
        return [self._match(each) for each in maps]

    def _match(self, tissue_map: TissueMap) -> TissueMap:
        check_is_fitted(self, "channels_")
        name = f"map of {tissue_map.image!r}"
        if abs(tissue_map.pixel_size / self.pixel_size_ - 1) > _SCALE_TOLERANCE:
            raise InputError(
                f"The {name} has pixels of {tissue_map.pixel_size:.3g} {tissue_map.unit}, but the "
                f"model's are {self.pixel_size_:.3g}. Make all maps with pixels of one size."
            )
        if tissue_map.quantiles != self.quantiles_:
            raise InputError(
                f"The {name} was made with quantiles={tissue_map.quantiles}, but the model's "
                f"with {self.quantiles_}. Make all maps alike."
            )
        if tissue_map.channels == self.channels_:
            return tissue_map
        names = match_names(self.channels_, tissue_map.channels, f"the {name}")
        order = [tissue_map.channels.index(str(name)) for name in names]
        return replace(tissue_map, values=tissue_map.values[..., order], channels=self.channels_)

    def predict_patches(self, tissue_map: TissueMap) -> tuple[np.ndarray, np.ndarray]:
        """Classify the non-overlapping patches that are at least half tissue.

        Returns
        -------
        corners : ndarray of shape (patches, 2)
            The row and column of each patch's top-left pixel.
        score : ndarray of shape (patches,)
            From 0 to 1. A patch is called diseased above 0.5.
        """
        tissue_map = self._match(tissue_map)
        corners = grid_corners(tissue_map, self.patch_size_)
        return corners, self._score(tissue_map, corners) if len(corners) else np.empty(0)

    def _score(self, tissue_map: TissueMap, corners: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class MeanBaseline(PatchClassifier):
    """Logistic regression on each patch's mean level of each marker, with an L2 penalty.

    If this tells the groups apart, they differ in staining or in composition, and a network's
    success says nothing about arrangement.

    Parameters
    ----------
    patch_size : int
        The side of a patch, in pixels of the map.
    penalty : float
        The weight of the L2 penalty. Raise it to shrink the coefficients.
    """

    patch_size: int = 32
    penalty: float = 1.0

    def fit(self, maps: Sequence[TissueMap]) -> Self:
        """Learn from maps that are each labelled diseased or not."""
        maps = self._remember(maps, self.patch_size)
        means = [self._means(each, grid_corners(each, self.patch_size)) for each in maps]
        labels = np.repeat([bool(each.diseased) for each in maps], [len(each) for each in means])
        regression = LogisticRegression(alpha=self.penalty, class_weight="balanced", max_iter=1000)
        self.model_ = make_pipeline(StandardScaler(), regression).fit(np.vstack(means), labels)
        return self

    def _means(self, tissue_map: TissueMap, corners: np.ndarray) -> np.ndarray:
        sides = corners[..., None] + range(self.patch_size_)
        patches = (cut(tissue_map, rows, columns) for rows, columns in sides)
        means = [values[tissue].mean(axis=0, dtype=float) for values, tissue in patches]
        return np.reshape(means, (len(corners), len(self.channels_)))

    def _score(self, tissue_map: TissueMap, corners: np.ndarray) -> np.ndarray:
        return self.model_.predict_proba(self._means(tissue_map, corners))[:, 1]


def _require_animals(maps: Sequence[TissueMap]) -> None:
    if unknown := [each.image for each in maps if each.subject is None or each.diseased is None]:
        raise InputError(
            f"Give the subject of {listing(unknown)}, and say whether it is diseased. Images of "
            "one animal must not be on both sides of a test."
        )


def split_animals(
    maps: Sequence[TissueMap], n_training: int | None = None, random_state: int | None = 0
) -> tuple[list[TissueMap], list[TissueMap]]:
    """Divide maps into a training and a test set, keeping each animal on one side.

    Parameters
    ----------
    maps
        From at least two healthy and two diseased animals. Animals that have images of both
        kinds count for both, and are divided as a group of their own.
    n_training
        Animals of each group to train on. The paper takes 2; the default is half, rounded up.
    random_state
        Seed. Repeat with others to cross-validate.
    """
    _require_animals(maps)
    states, groups = defaultdict(set), defaultdict(list)
    for each in maps:
        states[each.subject].add(bool(each.diseased))
    for subject in sorted(states, key=str):
        groups[tuple(sorted(states[subject]))].append(subject)
    rng = np.random.default_rng(random_state)
    chosen: set[str | None] = set()
    for _, animals in sorted(groups.items()):
        count = (len(animals) + 1) // 2 if n_training is None else max(n_training, 0)
        chosen.update(animals[i] for i in rng.permutation(len(animals))[:count])
    training = [each for each in maps if each.subject in chosen]
    test = [each for each in maps if each.subject not in chosen]
    if any(len({each.diseased for each in side}) < 2 for side in (training, test)):
        healthy, diseased = (sum(state in has for has in states.values()) for state in (0, 1))
        raise InputError(
            f"There are {healthy} healthy and {diseased} diseased animals. A test across animals "
            "needs at least one of each to train on, and one more of each to hold out."
        )
    return training, test


def classify_patches(model: PatchClassifier, maps: Sequence[TissueMap]) -> pd.DataFrame:
    """Apply a trained model to the non-overlapping patches of each map.

    Returns
    -------
    DataFrame
        A row per patch: ``image``, ``subject``, its centre ``x`` and ``y``, the image's label
        ``diseased``, and the model's ``score`` from 0 to 1.
    """
    tables = []
    for each in maps:
        corners, score = model.predict_patches(each)
        x, y = (each.origin + (corners[:, ::-1] + model.patch_size_ / 2) * each.pixel_size).T
        place = {"image": each.image, "subject": each.subject, "x": x, "y": y}
        tables.append(pd.DataFrame(place | {"diseased": each.diseased, "score": score}))
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def held_out_scores(model: PatchClassifier, maps: Sequence[TissueMap]) -> pd.Series:
    """Score a trained model on the patches of other animals. Training animals are refused.

    A patch is called diseased above a score of 0.5, and counts as diseased if its image is.

    Returns
    -------
    Series
        ``precision`` (NaN if no patch is called), ``recall``, ``AUROC``, and ``chance``, the
        precision of guessing. Recall stays below 1 if some patches hold no lesion.
    """
    _require_animals(maps)
    patches = classify_patches(model, maps)
    if seen := model.subjects_ & {each.subject for each in maps}:
        raise InputError(f"The model was trained on {listing(sorted(seen, key=str))}. Hold it out.")
    truth, called = patches["diseased"].astype(bool), patches["score"] > 0.5
    if truth.nunique() < 2:
        raise InputError("Scoring needs patches from both healthy and diseased images.")
    precision = precision_score(truth, called, zero_division=np.nan)
    scores = precision, recall_score(truth, called), roc_auc_score(truth, patches["score"])
    return pd.Series([*scores, truth.mean()], ["precision", "recall", "AUROC", "chance"])
