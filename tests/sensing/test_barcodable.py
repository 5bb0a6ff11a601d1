import numpy as np
import pandas as pd
import pytest

from cisi_helpers.errors import InputError
from cisi_helpers.sensing import barcodable

NO_BARCODE = [
    "DNA",
    "DNA1",
    "dna_2",
    "Ir191",
    "193Ir",
    "Ir193Di",
    "DNA1(Ir191Di)",
    "191Ir_DNA1",
    "Iridium_191",
    "dsDNA",
    "DAPI",
    "DAPI-01",
    "DAPI_C3",
    "Hoechst1",
    "HOECHST_33342",
    "DRAQ5",
    "SYTO13",
    "nuclei",
    "Nucleus",
    "HH3",
    "Histone H3",
    "HistoneH3_In113",
    "176Yb_HH3",
    "BCKG190",
    "190BCKG",
    "Background",
    "ArAr80",
    "80ArAr-ArAr80",
    "Xe131",
    "131Xe(Xe131Di)",
    "Pb208Di",
    "I127",
    "Ba138",
    "Ru100",
    "blank_Cy3_cyc15",
    "Blank2",
    "Empty-3",
    "EmptyA",
    "AF1",
    "Autofluorescence",
    "Cisplatin",
]
ANTIBODIES = [
    "CD3",
    "DNAM-1",
    "DNA-PKcs",
    "DNase1",
    "pHH3",
    "p-Histone H3",
    "Phospho-Histone H3",
    "Histone H3 (pS28)",
    "HistoneH3K27me3",
    "Cit-Histone H3",
    "Ki-67",
    "AR",
    "Iba1",
    "IRF4",
    "BAP1",
    "BAX",
    "I-A/I-E",
    "IL17",
    "CA9",
    "Nd143Di",
    "172Yb",
    "CD4_AF488",
    "AFP",
    "Nucleolin",
    "Cytokeratin",
    "CS1",
    "NaKATPase",
    "CISI_1",
    "C",
    "P",
]


def test_only_nuclear_stains_and_channels_without_an_antibody_go():
    kept, left_out = barcodable(pd.DataFrame(columns=[*NO_BARCODE, *ANTIBODIES]))
    assert (list(kept), left_out) == (ANTIBODIES, NO_BARCODE)


def test_the_elements_of_a_mibi_table_go():
    table = pd.DataFrame(columns=["C", "Na", "Si", "CD3", "Au"])
    assert list(barcodable(table)[0]) == ["CD3"]


def test_named_markers_stay():
    table = pd.DataFrame(np.eye(3), columns=["DNA1", "DNA2", "CD3"])
    assert barcodable(table, keep=["dna 2"])[1] == ["DNA1"]
    with pytest.raises(InputError, match="only nuclear"):
        barcodable(table.iloc[:, :2])


def test_the_channels_of_a_real_imc_image(real_data):
    names = sorted(path.stem for path in real_data("imc-spleen/ROIs/ROI002").glob("*.tiff"))
    left_out = barcodable(pd.DataFrame(columns=names))[1]
    assert left_out == ["DNA1_Ir191", "DNA3_Ir193", "HistoneH3_Yb176"]
