"""What the chapter on decoding images checks."""

from functools import partial

from cisi_helpers.book.chapter import Claim


def claims(scores, ours, n_channels, rare, common, misplaced, invented):
    claim = partial(Claim, simulated=True)
    network, lasso = ours.mean(), scores["Lasso"][n_channels].mean()
    alone, crowded = misplaced.iloc[[0, -1]]
    return [
        claim(
            what="A small network decodes images far better than the lasso does",
            ours=f"Mean r {network:.2f} from {n_channels} channels, with uneven conjugates",
            rule="At least 0.9, with at most half of the lasso's error",
            agrees=network >= 0.9 and 1 - network <= (1 - lasso) / 2,
            section="How few channels will do",
            main=True,
        ),
        claim(
            what="Rare proteins are decoded worse than common ones",
            ours=f"Median r {rare:.2f} for the rarer half, and {common:.2f} for the others",
            rule="The rarer half has 1.5 times the error",
            agrees=1 - rare >= 1.5 * (1 - common),
            section="Where it fails",
        ),
        claim(
            what="Ions are misplaced most where proteins meet",
            ours=f"A share of {alone:.2f} with one protein, and {crowded:.2f} in crowded pixels",
            rule="Twice the share",
            agrees=crowded >= 2 * alone,
            section="Where it fails",
        ),
        claim(
            what="A protein that a slide lacks is seldom invented",
            ours=f"At worst, a share of {invented.max():.3f} of the squares passes its gate",
            rule="Under 0.01",
            agrees=invented.max() < 0.01,
            section="Where it fails",
        ),
    ]
