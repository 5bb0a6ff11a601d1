"""Type a lab's cells from gates or from labelled cells.

The paper's forest only knows the types that it was shown, so it gives one of them to every cell,
tumour cells included. Here "unlabelled" is learnt too.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from cisi_helpers.categories import UNLABELLED, clean_labels
from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import match_names, name_key, select_columns
from cisi_helpers.phenotyping.forest import CellTypeForest, confident_types
from cisi_helpers.phenotyping.gates import BOUNDS, apply_gates, checked_gates, paper_gates
from cisi_helpers.phenotyping.scaling import MarkerScale, require_finite

_FAINTEST_TOP = 0.2  # of the median marker's top, in a panel titrated to even brightness
_CLEARLY_OVER = 0.1  # scaled distance past an upper bound that rules a type out
_OTHER_UNIT = 2.5  # ratio in brightness at which a forest no longer carries over


def _called(probabilities: pd.DataFrame, min_probability: float) -> pd.DataFrame:
    types = confident_types(probabilities, min_probability)
    return pd.DataFrame({"cell_type": types, "probability": probabilities.max(axis=1)})


def _keeping(known: pd.Series, called: pd.DataFrame) -> pd.DataFrame:
    """Put the known types over the called ones."""
    given = known.notna().to_numpy()
    types = np.where(given, known.astype(object), called["cell_type"].astype(object))
    probability = np.where(given, 1.0, called["probability"])
    return called.assign(cell_type=pd.Categorical(types), probability=probability)


def _titrated_scale(cells: pd.DataFrame) -> MarkerScale:
    """Where a type is absent, its marker's background must not be stretched up to 1."""
    scale = MarkerScale.of(cells)
    if (centred := scale.bottom < 0).any():
        raise InputError(
            f"The paper's gates need raw ion counts, and {listing(cells.columns[centred])} "
            "look centred or z-scored."
        )
    return replace(scale, top=scale.top.clip(lower=_FAINTEST_TOP * scale.top.median()))


def _in_scaled_units(gates: pd.DataFrame, scale: MarkerScale) -> pd.DataFrame:
    by_row = MarkerScale(
        *(end[gates["marker"]].set_axis(gates.index) for end in vars(scale).values())
    )
    return gates.assign(**by_row.unbounded(gates[BOUNDS].T).T)


def _ruled_out(scaled: pd.DataFrame, gates: pd.DataFrame, gated: np.ndarray) -> np.ndarray:
    """Cells that miss every gate by a wide margin."""
    background = scaled[~gated].median()[gates["marker"]].to_numpy()
    above = np.fmin(gates["above"], (gates["above"] + background) / 2).where(gates["above"].notna())
    widened = gates.assign(above=above, below=gates["below"] + _CLEARLY_OVER)
    return (apply_gates(scaled, widened) == UNLABELLED).to_numpy()


def types_from_gates(
    cells: pd.DataFrame,
    gates: pd.DataFrame | None = None,
    *,
    raw_thresholds: bool = False,
    forest: bool = True,
    min_probability: float = 0.5,
    random_state: int | None = 0,
) -> pd.DataFrame:
    """Gate the cells, and let a forest decide those that narrowly miss a gate.

    Parameters
    ----------
    cells
        Cells x markers, unscaled.
    gates
        A table like :func:`paper_gates`, which is the default.
    raw_thresholds
        Whether thresholds are in the unit of ``cells``, and not on the scale from 0 to 1.
    forest
        If False, every cell outside the gates is "unlabelled".
    min_probability
        A cell outside the gates needs more than this share of the forest's votes for a type.
    random_state
        Seeds the forest.

    Returns
    -------
    DataFrame
        ``cell_type``, and the ``probability`` of the likeliest type (1 inside a gate).
    """
    if gates is None:
        if raw_thresholds:
            raise InputError(
                "The paper's thresholds are scaled. Raw thresholds need your own gates."
            )
        gates = paper_gates()
        scale = _titrated_scale(select_columns(cells, gates["marker"].unique(), "the markers"))
    else:
        gates = checked_gates(gates)
        gates["marker"] = match_names(gates["marker"], cells.columns, "the cells' markers")
        scale = MarkerScale.of(cells[gates["marker"].unique()])
    if raw_thresholds:
        gated = apply_gates(cells, gates)
        gates = _in_scaled_units(gates, scale)
    elif (outside := ((gates[BOUNDS] < 0) | (gates[BOUNDS] > 1)).any(axis=1)).any():
        raise InputError(
            f"Thresholds run from 0 to 1, unlike those of {listing(gates['marker'][outside])}. "
            "If they are in the unit of your table, ask for raw thresholds (--raw-thresholds)."
        )
    else:
        gated = apply_gates(scale(cells), gates)

    inside = (gated != UNLABELLED).to_numpy()
    if not inside.any():
        raise InputError("No cell is inside any gate. Check the thresholds and their unit.")
    called = pd.DataFrame({"cell_type": gated, "probability": 1.0})
    if not forest or inside.all():
        return called
    certain = inside | _ruled_out(scale(cells), gates, inside)
    if certain.all() or gated[certain].nunique() < 2:
        return called
    model = CellTypeForest(random_state=random_state).fit(cells, gated.where(certain))
    votes = _called(model.predict_proba(cells[~certain]), min_probability)
    called.loc[~certain, "cell_type"] = votes["cell_type"].to_numpy(object)
    called.loc[~certain, "probability"] = votes["probability"].to_numpy()
    return called


def shared_markers(cells: pd.DataFrame, examples: pd.DataFrame) -> list[str]:
    """The markers of the examples that the cells have too. At least half must be there."""
    present = set(map(name_key, cells.columns))
    shared = [marker for marker in examples.columns if name_key(marker) in present]
    if not shared or 2 * len(shared) < min(examples.shape[1], cells.shape[1]):
        raise InputError(
            f"The tables share too few markers. The labelled cells have "
            f"{listing(examples.columns, 30)}; the others have {listing(cells.columns, 30)}."
        )
    return shared


def _require_same_unit(cells: pd.DataFrame, examples: pd.DataFrame) -> None:
    ratios = [
        (measure(cells.abs()) / measure(examples.abs())).median()
        for measure in (pd.DataFrame.mean, pd.DataFrame.median, pd.DataFrame.max)
    ]
    # The mix of types moves one of these measures; only another unit moves them all.
    if np.nanmin(ratios) > _OTHER_UNIT or np.nanmax(ratios) < 1 / _OTHER_UNIT:
        raise InputError(
            f"The cells are {ratios[0]:.2g} times as bright as the labelled cells. Use one unit "
            "for both or, if both hold a similar mix of types, rescale each marker (--rescale)."
        )


def types_from_examples(
    cells: pd.DataFrame,
    examples: pd.DataFrame,
    labels: pd.Series,
    *,
    rescale: bool = False,
    min_probability: float = 0.5,
    random_state: int | None = 0,
) -> pd.DataFrame:
    """Type cells with a forest trained on labelled ones.

    Parameters
    ----------
    cells, examples
        Cells x markers, unscaled. The markers that both have are used. If they are the same
        object, its labels are kept and the missing ones filled in.
    labels
        One for each example. Missing labels are passed over; "unlabelled" is learnt as a type.
    rescale
        Whether to match each marker's root mean square between the tables first.
    min_probability
        A cell needs more than this share of the forest's votes, or it is "unlabelled".
    random_state
        Seeds the forest.

    Returns
    -------
    DataFrame
        ``cell_type``, and the ``probability`` of the likeliest type.
    """
    partly_labelled, labels = cells is examples, clean_labels(labels, unify=True)
    markers = shared_markers(cells, examples)
    cells, examples = select_columns(cells, markers, "the cells' markers"), examples[markers]
    require_finite(cells)
    if rescale:
        ratio = (examples**2).mean() / (cells**2).mean()
        cells = cells * ratio.where(np.isfinite(ratio), 1) ** 0.5
    else:
        _require_same_unit(cells, examples)
    model = CellTypeForest(balance=None, max_per_type=1500, random_state=random_state)
    called = _called(model.fit(examples, labels).predict_proba(cells), min_probability)
    return _keeping(labels, called) if partly_labelled else called
