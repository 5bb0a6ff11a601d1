from .barcodes import (
    Candidates as Candidates,
    draw_candidates as draw_candidates,
    fewest_channels as fewest_channels,
    random_barcodes as random_barcodes,
)
from .calibration import fit_mixing as fit_mixing
from .coding import error_budgets as error_budgets, omp as omp, sparse_code as sparse_code
from .design import design_barcodes as design_barcodes
from .evaluation import (
    HeldOut as HeldOut,
    accuracy_by_channels as accuracy_by_channels,
    hold_out as hold_out,
    mean_r_on_slide as mean_r_on_slide,
)
from .fit_check import FitCheck as FitCheck
from .lasso_decoder import LassoDecoder as LassoDecoder
from .learned import LearnedDecoder as LearnedDecoder
from .measuring import (
    SLIDES as SLIDES,
    Slide as Slide,
    as_ion_counts as as_ion_counts,
    compress as compress,
    costain as costain,
    normalise_proteins as normalise_proteins,
)
from .metals import assign_metals as assign_metals, with_crosstalk as with_crosstalk
from .panel import Panel as Panel
from .panel_making import calibrate_panel as calibrate_panel, design_panel as design_panel
from .scores import (
    cell_correlations as cell_correlations,
    decoding_scores as decoding_scores,
    protein_correlations as protein_correlations,
)
from .selection import (
    Selection as Selection,
    score_candidates as score_candidates,
    select_barcodes as select_barcodes,
    summarise_candidates as summarise_candidates,
)
from .smaf import SMAF as SMAF
from .splitting import (
    Split as Split,
    cell_groups as cell_groups,
    split_cells as split_cells,
    subsample as subsample,
)
