from .baseline import plain_watershed as plain_watershed
from .cleanup import cleanup_gates as cleanup_gates
from .deconvolution import deconvolve as deconvolve, gaussian_psf as gaussian_psf
from .drift import correct_drift as correct_drift, estimate_drift as estimate_drift
from .focus import best_focal_plane as best_focal_plane, focus_scores as focus_scores
from .hot_pixels import clip_hot_pixels as clip_hot_pixels, erase_hot_pixels as erase_hot_pixels
from .illumination import (
    correct_flat_field as correct_flat_field,
    estimate_flat_field as estimate_flat_field,
    subtract_blank as subtract_blank,
)
from .indexing import (
    Chemistry as Chemistry,
    IndexingRun as IndexingRun,
    simulate_cycles as simulate_cycles,
)
from .matching import Agreement as Agreement, match_cells as match_cells
from .quantification import quantify as quantify
from .registration import shift_image as shift_image
from .segmentation import estimate_cell_diameter as estimate_cell_diameter, segment as segment
from .spillover import (
    compensate_spillover as compensate_spillover,
    spillover_matrix as spillover_matrix,
)
from .stitching import stitch as stitch, tile_offsets as tile_offsets
from .tags import cycle_schedule as cycle_schedule, design_tags as design_tags
