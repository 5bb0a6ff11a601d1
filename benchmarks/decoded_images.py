"""Decoded images.

Real single-protein images are mixed ion by ion, so the composites are simulated, and share their
ions with the truth. Bright antibodies are first diluted to five ions in a pixel that has any. The
breast fields are MIBI, with every fourth patient held out (14 of 58 fields). The spleen is IMC,
with 2 of 6 fields held out, probably of one specimen. Barcodes and decoders have default settings,
which were chosen on the training fields. The held-out fields were scored five times on the way,
and the mean r of a task moved by up to 0.04 from one set of barcodes to the next, since a few
bright cells decide r for a rare protein. Earlier scores prompted changes to the search and to
the model of the slide, which were then chosen on the training fields.

"Another slide" has conjugates with a log-normal SD of 0.2, counts 60% of the ions, and adds 0.03
stray ions to each pixel. The decoder is not told, and is not adapted unless the row says so. Cells
are those of `segment` in the breast and the published masks in the spleen; pixels are smoothed by
one pixel. The peer is the paper's lasso on smoothed pixels, with the same barcodes, and with the
dictionary (SMAF or none) and tolerance that did best on training fields. For "invented", each
protein is removed from the held-out images in turn, and a cell counts if it still passes the gate
of the true cells.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy import ndimage

from benchmarks.measuring import Row
from cisi_helpers import datasets, imaging, sensing
from cisi_helpers.sensing.scores import positive_level

HEADINGS = ("Figure", "Ours: mean r, worst r", "Lasso on pixels")
BREAST_16 = "CD3 CD4 CD8 CD20 CD68 CD14 CD11c HLADRDPDQ Tryptase CD31 SMA CK5 PanKRT FOXP3 Ki67 FAP"
BREAST_22 = (
    "GLUT1 CK5 CD4 PanKRT COLI ECAD CD14 CD8 CD68 FAP HLADRDPDQ FOXP3 Tryptase CD3 SMA CK7 MPO ER "
    "CD31 CD45 CD20 Ki67"
)
SPLEEN_10 = "CD11b CD20 CD3 CD45 CD4 CD68 CD8a CollagenI VIM alphaSMA"
TASKS = {  # proteins, channels, isotopes
    "Breast, 16 from 8": (BREAST_16, 8, 2),
    "Breast, 16 from 6": (BREAST_16, 6, 2),
    "Breast, 22 from 5": (BREAST_22, 5, 3),
    "Spleen, 10 from 5": (SPLEEN_10, 5, 2),
}
SLIDES = {"ideal": (0, 1, 0), "another slide": (0.2, 0.6, 0.03)}


def titrated(proteins: str) -> tuple[list[datasets.Field], list[datasets.Field]]:
    """Training and held-out fields, with the nuclear stain as "nuclei"."""
    if proteins == SPLEEN_10:
        fields = datasets.spleen_fields(["DNA1", *proteins.split()])
        fields, kept = (
            [replace(field, subject=field.name) for field in fields],
            ["ROI004", "ROI010"],
        )
    else:
        fields = datasets.breast_fields(["HH3", *proteins.split()])
        kept = sorted({field.subject for field in fields})[::4]
    training, rng = [f for f in fields if f.subject not in kept], np.random.default_rng(0)
    for field in fields:
        field.image["nuclei"] = field.image.pop(next(iter(field.image)))
    for name in proteins.split():
        level = np.concatenate([f.image[name][f.image[name] > 0] for f in training]).mean()
        for field in fields:
            field.image[name] = rng.binomial(field.image[name], min(1, 5 / level)).astype(np.uint16)
    return training, [field for field in fields if field.subject in kept]


def stain(image: dict, barcodes: pd.DataFrame, slide: str) -> dict:
    spread, counted, stray = SLIDES[slide]
    composites = sensing.costain_image(image, counted * barcodes, sensing.Slide(True, spread), 0)[1]
    rng = np.random.default_rng(int(image["nuclei"].sum()))
    for channel in barcodes.index:
        composites[channel] += rng.poisson(stray, image["nuclei"].shape)
    return composites


def cells(images: list[dict], fields: list[datasets.Field], names: pd.Index) -> pd.DataFrame:
    def means(plane: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return (np.bincount(mask.ravel(), plane.ravel()) / np.bincount(mask.ravel()))[1:]

    pairs = list(zip(images, fields, strict=True))
    return pd.DataFrame({n: np.concatenate([means(i[n], f.mask) for i, f in pairs]) for n in names})


def pixels(images: list[dict], names: pd.Index, step: int = 1) -> pd.DataFrame:
    def smooth(plane: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(plane.astype(np.float32), 1)[::step, ::step].ravel()

    return pd.DataFrame({name: np.concatenate([smooth(i[name]) for i in images]) for name in names})


def by_lasso(decoder: sensing.LassoDecoder, image: dict) -> dict:
    table = decoder.predict(pixels([image], decoder.barcodes.index))
    return {name: table[name].to_numpy().reshape(image["nuclei"].shape) for name in table}


def best_lasso(training: list[dict], barcodes: pd.DataFrame) -> sensing.LassoDecoder:
    truth = pixels(training, barcodes.columns, 11)
    mixed = pixels([stain(image, barcodes, "ideal") for image in training], barcodes.index, 11)
    learnt = sensing.SMAF(random_state=0).fit(truth[truth.sum(axis=1) > 1][::2]).dictionary_
    plain = pd.DataFrame(np.eye(truth.shape[1]), columns=truth.columns)
    options = [sensing.LassoDecoder(barcodes, *o) for o in product([learnt, plain], [2e-3, 0.1])]
    return max(options, key=lambda o: sensing.protein_correlations(truth, o.predict(mixed)).mean())


def scores(decode: Callable, composites: list[dict], fields: list[datasets.Field]) -> list[str]:
    """Of cells, and of pixels."""
    decoded, true, texts = list(map(decode, composites)), [field.image for field in fields], []
    for table in partial(cells, fields=fields), partial(pixels, step=3):
        names = pd.Index(decoded[0])
        r = sensing.protein_correlations(table(true, names=names), table(decoded, names=names))
        texts.append(f"{r.mean():.3f}, {r.min():.2f} ({r.idxmin()})")
    return texts


def invented(decoder: sensing.ImageDecoder, fields: list[datasets.Field]) -> str:
    barcodes, shares = decoder.barcodes_, {}
    truth = cells([field.image for field in fields], fields, barcodes.columns)
    for name, gate in ((2 * truth.median() + positive_level(truth)) / 3).items():
        without = [field.image | {name: 0 * field.image[name]} for field in fields]
        decoded = [decoder.predict(stain(image, barcodes, "ideal")) for image in without]
        shares[name] = (cells(decoded, fields, pd.Index([name]))[name] > gate).mean()
    return f"at most {max(shares.values()):.2%} of the cells ({max(shares, key=shares.get)})"


def with_masks(fields: list[datasets.Field]) -> list[datasets.Field]:
    masks = (imaging.segment(f.image["nuclei"]) if f.mask is None else f.mask for f in fields)
    return [replace(field, mask=mask) for field, mask in zip(fields, masks, strict=True)]


def measure() -> Iterator[Row]:
    for task, (proteins, n_channels, most) in TASKS.items():
        training, unseen = map(with_masks, titrated(proteins))
        images = [field.image for field in training]
        barcodes = sensing.design_barcodes(images, n_channels, max_per_protein=most)
        decoder = sensing.ImageDecoder(barcodes, ["nuclei"]).fit(images)
        lasso = partial(by_lasso, best_lasso(images, barcodes))
        for slide in SLIDES:
            composites = [stain(field.image, barcodes, slide) for field in unseen]
            both = [scores(method, composites, unseen) for method in (decoder.predict, lasso)]
            for level, ours, peer in zip(("cells", "pixels"), *both, strict=True):
                yield Row(f"{task}, {slide}: {level}", ours, peer)
        check = sensing.FitCheck(barcodes).fit(cells(images, training, barcodes.columns))
        found = check.account(cells(composites, unseen, barcodes.index), linear=True)
        adapted = found.adapt_images(decoder)
        yield Row(f"{task}, adapted to it: cells", scores(adapted.predict, composites, unseen)[0])
        dead = found.conjugates.query("verdict == 'dead'")
        yield Row(
            f"{task}: sound conjugates called dead", f"{len(dead)} of {len(found.conjugates)}"
        )
        yield Row(f"{task}: invented", invented(decoder, unseen))
