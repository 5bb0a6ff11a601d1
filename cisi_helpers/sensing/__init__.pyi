from .barcodes import (
    count_barcodes as count_barcodes,
    fewest_channels as fewest_channels,
    possible_entries as possible_entries,
    random_barcodes as random_barcodes,
    twofold_channels as twofold_channels,
)
from .design.metals import assign_metals as assign_metals, with_crosstalk as with_crosstalk
from .design.search import default_trials as default_trials, design_barcodes as design_barcodes
from .evaluation import (
    Experiment as Experiment,
    HeldOut as HeldOut,
    accuracy_by_channels as accuracy_by_channels,
    hold_out as hold_out,
    mean_r_on_slide as mean_r_on_slide,
)
from .lasso import error_budgets as error_budgets, omp as omp, sparse_code as sparse_code
from .neural.decoder import LearnedDecoder as LearnedDecoder
from .neural.image_decoder import ImageDecoder as ImageDecoder
from .neural.pixels import costain_image as costain_image
from .panel.fit_check import FitCheck as FitCheck
from .panel.for_images import score_images as score_images
from .panel.making import (
    calibrate_panel as calibrate_panel,
    design_panel as design_panel,
    fit_mixing as fit_mixing,
)
from .panel.panel import Panel as Panel
from .scores import (
    cell_correlations as cell_correlations,
    decoding_scores as decoding_scores,
    protein_correlations as protein_correlations,
)
from .selection import (
    Candidates as Candidates,
    LassoDecoder as LassoDecoder,
    Selection as Selection,
    draw_candidates as draw_candidates,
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
from .staining import (
    SLIDES as SLIDES,
    Slide as Slide,
    as_ion_counts as as_ion_counts,
    compress as compress,
    costain as costain,
    normalise_proteins as normalise_proteins,
)
from .tuning import (
    CHOSEN_CONDITION as CHOSEN_CONDITION,
    dictionary_similarity as dictionary_similarity,
    fit_models as fit_models,
    paper_conditions as paper_conditions,
    score_models as score_models,
)
from .validation import (
    barcodable as barcodable,
    check_cells as check_cells,
    check_training as check_training,
)
