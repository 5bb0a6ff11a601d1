from .paper_setup import (
    Experiment as Experiment,
    barcodes_and_dictionary as barcodes_and_dictionary,
    costaining_experiment as costaining_experiment,
    published_panel as published_panel,
)
from .real.cisi_imc import (
    evaluation_cells as evaluation_cells,
    published_barcodes as published_barcodes,
    published_dictionary as published_dictionary,
    training_cells as training_cells,
)
from .real.other_studies import (
    AnnotatedTile as AnnotatedTile,
    annotated_tile as annotated_tile,
    islet_cells as islet_cells,
    vgg16_weights as vgg16_weights,
)
from .real.spleens import (
    four_spleens as four_spleens,
    nine_spleens as nine_spleens,
    two_spleens as two_spleens,
)
from .real.tissue_images import (
    Field as Field,
    breast_field_names as breast_field_names,
    breast_fields as breast_fields,
    spleen_fields as spleen_fields,
)
from .simulated.images import (
    SimulatedAcquisition as SimulatedAcquisition,
    SimulatedTissue as SimulatedTissue,
    simulate_acquisition as simulate_acquisition,
    simulate_fields as simulate_fields,
    simulate_tissue as simulate_tissue,
    write_codex_folder as write_codex_folder,
)
from .simulated.imc_cells import (
    simulate_imc_cells as simulate_imc_cells,
    simulate_outlines as simulate_outlines,
)
from .simulated.spleens import (
    simulate_cohort as simulate_cohort,
    simulate_lesions as simulate_lesions,
    simulate_spleen as simulate_spleen,
)
