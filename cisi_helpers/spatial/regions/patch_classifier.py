"""What the classifiers of patches share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import match_names
from cisi_helpers.spatial.regions.maps import TissueMap
from cisi_helpers.spatial.regions.patches import grid_corners, require_patches

_SCALE_TOLERANCE = 0.1


class PatchClassifier(BaseEstimator):
    """Remembers its training maps, and matches others to them."""

    def _remember(self, maps: Sequence[TissueMap], patch_size: int) -> list[TissueMap]:
        if unknown := [each.image for each in maps if each.diseased is None]:
            raise InputError(f"Say whether these images are diseased: {listing(unknown)}.")
        if len({each.diseased for each in maps}) < 2:
            raise InputError("Training needs both healthy and diseased images.")
        require_patches(maps, patch_size)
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
