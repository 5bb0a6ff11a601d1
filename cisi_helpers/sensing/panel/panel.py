"""A panel: barcodes, their decoders, and what a lab needs to make and trust them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers.checks import dense_table
from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import name_key
from cisi_helpers.parallel import Progress
from cisi_helpers.sensing.barcodes import direct_pairs
from cisi_helpers.sensing.design.metals import metal_key
from cisi_helpers.sensing.neural.decoder import LearnedDecoder
from cisi_helpers.sensing.neural.image_decoder import ImageDecoder
from cisi_helpers.sensing.panel.fit_check import REFUSALS, Account, FitCheck, conjugate_table
from cisi_helpers.sensing.scores import positive_level

METHODS = ("learned", "lasso")
_LEAST_DILUTION = 0.1  # an antibody saturates, so ever more of it would only add background
_FAULTS = {
    "dead": "dead: make this conjugate again",
    "weak": "weak: check this conjugate's labelling and amount",
    "unknown": "not confirmed: check it on tissue with positive cells",
}


@dataclass(frozen=True, eq=False)
class Panel:
    """Everything that decoding needs. :func:`design_panel` makes one.

    Attributes
    ----------
    barcodes : DataFrame, channels x proteins
        What to conjugate.
    decoder : LearnedDecoder
        Fitted to the mixing, which may include crosstalk or a calibration.
    dictionary : DataFrame, proteins x modules
        For the paper's lasso.
    training : DataFrame, cells x proteins
        A sample of the training cells, for adapting, checking and calibrating.
    accuracy : DataFrame, proteins x conditions
        Pearson's r to expect on new cells.
    metals : Series, optional
        The metal of each channel.
    notes : list of str
        How the panel was made and its accuracy measured.
    conjugates : DataFrame, optional
        The strength and verdict of each, once the panel is adapted or calibrated.
    advice : DataFrame, optional
        A row per protein: "r", "precision" and "recall", each also "after dilution", the
        "relative brightness" and "dilution", and for a new design "leave uncompressed".
    image_decoder : ImageDecoder, optional
        If the panel was designed from images. :meth:`adapt` adapts it too.
    image_accuracy : DataFrame, optional
        A row per protein: Pearson's r of :func:`score_images` on new subjects, for two slides.
    hot_pixels : str
        The filter that the training images went through, and that composite images will.
    """

    barcodes: pd.DataFrame
    decoder: LearnedDecoder
    dictionary: pd.DataFrame
    training: pd.DataFrame
    accuracy: pd.DataFrame
    metals: pd.Series | None = None
    notes: list[str] = field(default_factory=list)
    conjugates: pd.DataFrame | None = None
    advice: pd.DataFrame | None = None
    image_decoder: ImageDecoder | None = None
    image_accuracy: pd.DataFrame | None = None
    hot_pixels: str = "auto"

    @property
    def mixing(self) -> pd.DataFrame:
        """What each protein (columns) is expected to add to each channel (rows)."""
        return self.decoder.barcodes_

    @property
    def uncompressed(self) -> dict[str, str]:
        """The protein of each channel that holds one protein, and all of it."""
        rows, columns = direct_pairs(self.barcodes.to_numpy())
        return dict(zip(self.barcodes.index[rows], self.barcodes.columns[columns], strict=True))

    def names_of(self, channel: str) -> list[str]:
        """What a table may call a channel: its name, its metal or, if uncompressed, its protein."""
        metal = [] if self.metals is None else [self.metals[channel]]
        protein = [self.uncompressed[channel]] if channel in self.uncompressed else []
        return [channel, *metal, *protein]

    def channel_columns(self, markers: pd.Index) -> list[str]:
        """Find each channel among a table's markers, by any of :meth:`names_of`."""
        columns, missing = [], []
        for channel in self.barcodes.index:
            names = self.names_of(channel)
            hits = ([m for m in markers if metal_key(m) == metal_key(name)] for name in names)
            found = next(filter(None, hits), [])
            if len(found) > 1:
                raise InputError(f"Channel {channel!r} could be {listing(found)}. Keep one.")
            columns += found
            missing += [] if found else [" or ".join(names)]
        if missing:
            raise InputError(
                f"The panel's channels are missing from the cells: {listing(missing)}. "
                f"Found there: {listing(markers, 30)}."
            )
        return columns

    def composites(self, cells: AnnData) -> pd.DataFrame:
        """The cells' composite channels, under the panel's names."""
        columns = self.channel_columns(cells.var_names)
        return dense_table(cells)[columns].set_axis(self.barcodes.index, axis=1)

    @cached_property
    def _fit_check(self) -> FitCheck:
        # An adapted panel starts from the plan again, as the next run has faults of its own.
        return FitCheck(self.barcodes, self.decoder.barcodes).fit(self.training)

    def check(self, cells: AnnData, progress: Progress = None) -> pd.DataFrame:
        """Say for each image whether its composites fit. See :meth:`FitCheck.check`."""
        return self._fit_check.check(self.composites(cells), cells.obs.get("image"), progress)

    def adapt(self, cells: AnnData, raw: bool = False) -> Self:
        """Fit the panel to one staining run, from its composites alone.

        Parameters
        ----------
        cells : AnnData
            A table whose markers include the panel's channels. At most 40,000 cells are read.
            With fewer than 50 the decoder stays as it is.
        raw : bool
            Go on even if the values look transformed or too dim, and do not raise ``InputError``.

        Returns
        -------
        Panel
            A new panel for this run, which decodes to the same unit. Its ``conjugates`` have a row
            for each: ``protein``, ``channel``, ``strength`` against the antibody's strongest, and a
            ``verdict`` of "sound", "weak", "dead" or "unknown".

        Examples
        --------
        >>> from anndata import AnnData
        >>> from cisi_helpers.datasets import simulate_imc_cells
        >>> from cisi_helpers.sensing import costain, design_panel
        >>> cells = simulate_imc_cells(2000)[:, ["CD3", "CD20", "CD68", "SMA", "MPO"]].copy()
        >>> panel = design_panel(cells[:1000], 4, effort=0.01)
        >>> slide = AnnData(costain(cells[1000:].to_df(), panel.barcodes, random_state=0)[1])
        >>> adapted = panel.adapt(slide)
        >>> list(adapted.conjugates)
        ['protein', 'channel', 'strength', 'verdict']
        >>> adapted.decode(slide).obs["unfamiliar"].dtype
        dtype('bool')
        """
        account = self._fit_check.account(self.composites(cells), images=cells.obs.get("image"))
        return self._adapted(account, raw)

    def adapt_and_check(
        self, cells: AnnData, raw: bool = False, progress: Progress = None, linear: bool = False
    ) -> tuple[Self, pd.DataFrame]:
        """The results of :meth:`adapt` and :meth:`check`, from one fit.

        ``linear`` says that the values are known to be untransformed, as an instrument's are.
        """
        composites, images = self.composites(cells), cells.obs.get("image")
        account = self._fit_check.account(composites, linear, images)
        adapted = self._adapted(account, raw)
        return adapted, self._fit_check.check(composites, images, progress, account)

    def _adapted(self, account: Account, raw: bool) -> Self:
        verdict, detail, _ = account.finding
        if verdict in REFUSALS and not raw:
            problem = REFUSALS[verdict].format(detail)
            raise InputError(f"The channels {listing(self.barcodes.index)} {problem}")
        decoder = account.adapt(self.decoder)
        of_images = self.image_decoder and account.adapt_images(self.image_decoder)
        return replace(
            self, decoder=decoder, image_decoder=of_images, conjugates=account.conjugates
        )

    def decode(
        self,
        cells: AnnData,
        method: str = "learned",
        coverage: float | None = None,
        progress: Progress = None,
    ) -> AnnData:
        """Turn composite channels into proteins.

        Parameters
        ----------
        cells
            A table whose markers include the panel's channels.
        method
            "learned", or the paper's "lasso".
        coverage
            If given, ``layers["low"]`` and ``layers["high"]`` bound this share of the true values.

        Returns
        -------
        AnnData
            The panel's proteins, then the other markers unchanged, with the cells' ``obs``,
            ``obsm``, ``obsp`` and ``uns``. ``var["decoded"]`` tells the two kinds apart. A measured
            marker with the name of a decoded protein gets the prefix ``GT_``. After :meth:`adapt`,
            the learned decoder sets ``obs["unfamiliar"]`` for cells unlike all training cells.
        """
        if method not in METHODS:
            raise InputError(f"There is no method {method!r}. Choose from {listing(METHODS)}.")
        if coverage is not None and method != "learned":
            raise InputError("Only the learned decoder gives intervals.")
        composites, obs = self.composites(cells), cells.obs.copy()
        bounds: list[pd.DataFrame] = []
        if method == "learned":
            proteins, bounds, unfamiliar = self.decoder.decode(composites, coverage, progress)
            if self.conjugates is not None:
                obs["unfamiliar"] = unfamiliar
        else:
            from cisi_helpers.sensing.selection import LassoDecoder  # numba is slow to import

            proteins = LassoDecoder(self.mixing, self.dictionary).predict(composites, progress)
        for protein in self.uncompressed.values():
            channel = self.mixing[protein].idxmax()
            shares = self.mixing.loc[channel]
            if np.count_nonzero(shares) == 1:  # else crosstalk has been removed
                proteins[protein] = composites[channel].clip(lower=0) / shares[protein]

        others = dense_table(cells).drop(columns=self.channel_columns(cells.var_names))
        taken = set(map(name_key, proteins.columns))
        names = [f"GT_{name}" if name_key(name) in taken else name for name in others.columns]
        var = pd.DataFrame(index=[*proteins.columns, *names])
        var["decoded"] = var.index.isin(proteins.columns.difference(self.uncompressed.values()))
        dtype = np.result_type(cells.X, np.float32)
        values, *sides = (np.hstack([part, others], dtype=dtype) for part in (proteins, *bounds))
        layers = dict(zip(("low", "high"), sides, strict=False))
        slots = {name: dict(getattr(cells, name)) for name in ("uns", "obsm", "obsp")}
        return AnnData(values, obs, var, layers=layers, **slots)

    def labelling_sheet(self) -> pd.DataFrame:
        """A row for each conjugate to make, with advice on its antibody's concentration."""
        advice = self.advice
        if advice is None:
            advice = titration(self.training, self.barcodes, self.mixing)
        sheet = conjugate_table(self.barcodes, share=self.barcodes)
        sheet = sheet.rename(columns={"protein": "antibody", "share": "share of the antibody"})
        sheet.insert(2, "metal", "" if self.metals is None else sheet["channel"].map(self.metals))
        shown = advice.filter(["relative brightness", "dilution", "r after dilution"])
        sheet = sheet.join(shown.round(3), on="antibody")
        sheet["titration"] = sheet["dilution"].map(_in_words)
        direct = sheet["antibody"].isin(self.uncompressed.values())
        sheet.loc[direct, "titration"] = "uncompressed: titrate as usual"
        if "owned" in advice:
            owned = sheet["antibody"].map(advice["owned"].str.split(", "))
            sheet["owned"] = [metal in own for metal, own in zip(sheet.metal, owned, strict=True)]
        if self.conjugates is not None:
            found = self.conjugates.set_index(["protein", "channel"])[["strength", "verdict"]]
            sheet = sheet.join(found.round(2), on=["antibody", "channel"])
            sheet["titration"] = sheet["verdict"].map(_FAULTS).fillna(sheet["titration"])
        return sheet


def titration(
    training: pd.DataFrame, barcodes: pd.DataFrame, mixing: pd.DataFrame, tolerance: float = 2.5
) -> pd.DataFrame:
    """Each antibody's "relative brightness" in the channels, and the "dilution" that evens it out.

    The paper titrates so that every antibody's positive cells are equally bright. The target is
    the median of the compressed antibodies, which following the advice does not move. Antibodies
    within a factor of ``tolerance`` stay as they are.
    """
    bright = positive_level(training) * mixing.where(barcodes > 0).sum()
    compressed = ~np.isin(np.arange(len(bright)), direct_pairs(barcodes.to_numpy())[1])
    relative = bright / (bright[compressed] if compressed.any() else bright).median()
    far = compressed & ~relative.between(1 / tolerance, tolerance)
    dilution = relative.map("{:.2g}".format).astype(float).clip(lower=_LEAST_DILUTION).where(far, 1)
    return pd.DataFrame({"relative brightness": relative, "dilution": dilution})


def _in_words(dilution: float) -> str:
    if dilution < 1:
        return f"dim or rare: use {1 / dilution:.1f} times as much"
    return f"bright: dilute {dilution:g}-fold" if dilution > 1 else "keep the concentration"
