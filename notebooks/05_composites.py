# ---
# jupyter:
#   cisi:
#     quick: {max_cells: 1200, n_steps: 50}
# ---

# %% [markdown]
# # Simulated and measured composites

# %% tags=["parameters"]
data = "cisi-imc-evaluation"  # the measured composites; "cisi-imc", or your own cell table
conjugate_error = 0.2  # of the virtual slide: log-normal SD of each conjugate's strength
background = 0.2  # of the virtual slide: as a share of each channel's median
max_cells = 20_000  # larger tables are subsampled
n_steps = 600  # training steps of the learned decoder
mask = None  # a TIFF of cell outlines to paint on; None uses simulated tissue
mask_image = None  # the image that this mask belongs to
mask_labels = "object"  # the cells' column that holds their labels in the mask
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import tifffile

from cisi_helpers import plots, sensing
from cisi_helpers.book import chapter
from cisi_helpers.datasets.simulated.imc_cells import PIXEL_SIZE, simulate_outlines

slide = sensing.Slide(shot_noise=True, conjugate_error=conjugate_error, background=background)
experiment = chapter.load_experiment(data, slide, max_cells, seed)

# %% [markdown]
# **Time:** about 40 minutes. **You will learn to**
#
# - check a barcoded panel against ground truth on the same cells;
# - name the ways in which a real channel differs from $Y = AX$;
# - tell whether accuracy is lost in the staining or in the dictionary;
# - read a correlation for what it says about single cells.
#
# ## One slide, stained twice
#
# So far our [composites](../book/glossary.md#composite) were the exact product $Y = AX$. To test a
# real panel, the paper stained its slides with two mixes at once: the barcoded antibodies, and the
# same antibodies on one spare isotope each. In such a [co-stain](../book/glossary.md#co-stain)
# every cell has measured composites *and* its own ground truth.
#
# This chapter runs on those cells wherever it can download them; the note at the top says whether
# it could. Otherwise it stains a **virtual slide**, whose channel $c$ in a cell with proteins $x$
# reads
#
# $$y_c = \frac{1}{60}\,\mathrm{Poisson}\left(60 \left[\sum_p A_{cp}\, e^{\sigma z_{cp}}\, x_p
# + b_c\right]\right).$$
#
# - [Conjugate error](../book/glossary.md#conjugate-error). A conjugate is an antibody with one
#   isotope attached. Each is made and pipetted separately, so its strength is off by a factor
#   $e^{\sigma z}$, with $z$ standard normal. All cells share it.
# - **Background** $b_c$ adds to every cell.
# - **Counting noise**, or shot noise. The instrument counts ions, here over the 60 pixels of a
#   typical cell.
#
# The first check needs no decoder: does each channel follow the one computed from the truth?

# %%
truth, composites, barcodes = experiment.truth, experiment.composites, experiment.barcodes
stained = "Measured" if experiment.measured else "Simulated"
ideal = sensing.compress(truth, barcodes)
channel_r = sensing.protein_correlations(ideal, composites)

# %% tags=["hide-input"]
basis = f"{stained} composites of {len(truth):,} cells"
title = f"{stained} channels follow Y = AX with a mean r of {channel_r.mean():.2f}"
names = [f"{name}, r = {r:.2f}" for name, r in channel_r[:8].items()]
_, axes = plots.grid(title, names, columns=4, row_height=2)
for ax, name in zip(axes, channel_r.index, strict=False):
    ax.scatter(ideal[name], composites[name], s=3, alpha=0.4, linewidths=0)
    ax.axline((0, 0), slope=1, color=plots.GREY, linewidth=0.8)
    ax.set(xlabel="Y = AX (counts)", ylabel=f"{stained} (counts)" * (ax in axes[::4]))
plots.footnote(basis + f"; the first 8 of {len(channel_r)} channels" * (len(channel_r) > 8))
plt.show()

# %% [markdown]
# Look for rays of different slopes. Each ray is one protein's positive cells, and its slope is the
# true strength of that conjugate. The decoder assumes that every slope is 1, as on the grey line.
#
# ## Decoding, protein by protein
#
# The paper decodes measured composites with a [tolerance](../book/glossary.md#tolerance) of 0.02,
# ten times looser than in its simulations, so that the [lasso](../book/glossary.md#lasso) does not
# explain noise with extra modules. Beside it we run the learned decoder of
# [the chapter on better decoders](07_better_decoders.ipynb).
#
# The learned decoder trains on simulated faults of the same kinds as our virtual slide's, so its
# lead there may overstate its lead on a real one. **Only a run on measured composites checks it.**

# %%
decoders = {
    "Lasso": experiment.fit(sensing.LassoDecoder(barcodes, experiment.dictionary, 0.02, 200)),
    "Learned": experiment.fit(sensing.LearnedDecoder(barcodes, n_steps, random_state=seed)),
}
decoded = {name: decoder.predict(composites) for name, decoder in decoders.items()}
r = pd.DataFrame({name: sensing.protein_correlations(truth, x) for name, x in decoded.items()})
r = r.sort_values("Lasso", ascending=False).rename_axis(index="Protein", columns="Decoder")

# %% tags=["hide-input", "drift"]
colours = {"Lasso": plots.PAPER, "Learned": plots.OURS}
_, ax = plots.subplots("Mean r is {:.2f} for the lasso and {:.2f} learned".format(*r.mean()))
long = r.melt(value_name="Pearson's r with the truth", ignore_index=False).reset_index()
sns.barplot(long, x="Protein", y=long.columns[-1], hue="Decoder", palette=colours, errorbar=None)
ax.axhline(0.80, color=plots.GREY, linestyle="--", linewidth=1, label="The paper's mean")
ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
plots.footnote(basis)
chapter.show(r)

# %% [markdown]
# A protein suffers when it is rare or dim beside the others in its channels, because a small error
# in them is a large one in it.
#
# ## Let the slide correct the decoder
#
# The slopes of those rays can be found without the truth, as
# [a later chapter](17_self_calibration.ipynb) explains. `cisi decode` makes this
# [adaptation](../book/glossary.md#adaptation) by default. Each fitted decoder now adapts to the
# composites that it is about to decode, and the truth only scores the result.

# %%
parts = []
for (training, rows), fold in zip(experiment.folds, decoders["Learned"].folds, strict=True):
    account = (
        sensing.FitCheck(barcodes, random_state=seed).fit(training).account(composites.iloc[rows])
    )
    parts.append(account.adapt(fold.decoder).predict(composites.iloc[rows]).set_axis(rows))
adapted = pd.concat(parts).sort_index().set_axis(truth.index)
adapted_r = sensing.protein_correlations(truth, adapted)

# %% tags=["hide-input", "drift"]
chapter.say(
    f"On these {stained.lower()} composites, adapting moves the mean r from "
    f"{r['Learned'].mean():.2f} to {adapted_r.mean():.2f}, and the worst protein's from "
    f"{r['Learned'].min():.2f} to {adapted_r.min():.2f}."
)

# %% [markdown]
# ## What a correlation looks like
#
# The paper decodes cells, not pixels, so its decoded image is the cells' outlines filled with their
# values. We paint the lasso's best, middle and worst protein. The authors' tables come without
# masks, so unless you give one, **the outlines and their arrangement are simulated**, and only the
# values belong to our cells.

# %%
if mask is None:
    shown = truth.sample(min(600, len(truth)), random_state=seed)
    outlines, labels = simulate_outlines(shown, random_state=seed), np.arange(len(shown)) + 1
else:
    obs = experiment.cells.obs
    obs = obs[obs["image"] == str(mask_image)] if "image" in obs else obs
    chapter.require(len(obs) and mask_labels in obs, "scored cells of mask_image, with mask_labels")
    shown, outlines, labels = truth.loc[obs.index], tifffile.imread(mask), obs[mask_labels]

# %% tags=["hide-input"]
tops = truth.quantile(0.99).where(lambda top: top > 0, truth.max())
painted = {
    f"{protein}: {name.lower()}": x.loc[shown.index, protein] / tops[protein]
    for protein in r.index[[0, len(r) // 2, -1]]
    for name, x in {"Truth": truth, **decoded}.items()
}
painted = {name: values.clip(upper=1).set_axis(labels) for name, values in painted.items()}
title = f"Truth and decoded values on {'simulated' if mask is None else 'your'} outlines"
unit, pixel_size = "Share of the truth's 99th percentile", PIXEL_SIZE if mask is None else None
plots.painted_cells(outlines, painted, title, unit, pixel_size, columns=3)
plots.footnote(f"{stained} composites")
plt.show()

# %% [markdown]
# Pearson's r is ruled by the brightest cells. Compare the dim ones too: the lasso sets many to
# exactly zero, and hands a weak protein some of its channel-mates' signal. That is why the paper
# recommends compression for telling cell types apart, and a channel of its own for any marker
# whose level matters.
#
# ## Where is the accuracy lost?
#
# There are two suspects. The staining may depart from $Y = AX$, or the
# [dictionary](../book/glossary.md#dictionary) may not suit the new tissues. The paper separates
# them with four conditions: stained or ideal composites, each decoded with the training dictionary
# $U$ or with one learnt from the scored cells' own truth. That second dictionary is cheating, on
# purpose: it shows the most that retraining could bring.

# %%
own = sensing.LassoDecoder(barcodes, None, 0.02, 200, random_state=seed).fit(truth)
conditions = pd.DataFrame()
for source, channels in {stained: composites, "Y = AX": ideal}.items():
    for name, decoder in {"training": decoders["Lasso"], "own": own}.items():
        found = decoder.predict(channels)
        conditions[f"{source}, {name} U"] = sensing.protein_correlations(truth, found)
as_stained, with_own, if_ideal, _ = conditions.mean()

# %% tags=["hide-input"]
title = (
    f"Ideal staining would change the mean r by {if_ideal - as_stained:+z.2f}, "
    f"and the cells' own dictionary by {with_own - as_stained:+z.2f}"
)
_, ax = plots.subplots(title, height=2.9)
sns.boxplot(conditions, orient="h", color="white", showfliers=False, showmeans=True, ax=ax)
sns.stripplot(conditions, orient="h", color=plots.PAPER, jitter=False, ax=ax)
ax.set(xlabel="Pearson's r of each protein (triangle: their mean)")
plots.footnote(basis)
chapter.show(conditions)

# %% [markdown]
# ## Other slides
#
# One staining run is one draw of the faults. The book uses seven kinds of
# [simulated slide](../book/glossary.md#simulated-slide). Beyond the three faults above, `titration`
# is the log-normal spread of each antibody's concentration, and `brightness` a factor on the whole
# slide.

# %%
pd.DataFrame({name: vars(kind) for name, kind in sensing.SLIDES.items()}).T

# %% [markdown]
# The same cells go onto each kind, in three runs. Neither decoder is told which.

# %%
by_slide = pd.DataFrame(index=pd.Index(sensing.SLIDES, name="Slide"))
for name, decoder in decoders.items():
    by_slide[name] = [
        sensing.mean_r_on_slide(decoder, truth, barcodes, kind) for kind in sensing.SLIDES
    ]

# %% tags=["hide-input", "drift"]
n_better = (by_slide["Learned"] > by_slide["Lasso"]).sum()
_, ax = plots.subplots(f"The learned decoder has the smaller error on {n_better} of 7 slides")
errors = (1 - by_slide).melt(
    var_name="Decoder", value_name="Error (1 − mean r)", ignore_index=False
)
look = {"hue": "Decoder", "palette": colours, "errorbar": None}
sns.barplot(errors.reset_index(), x="Error (1 − mean r)", y="Slide", **look)
plots.footnote(f"Composites simulated from {len(truth):,} cells")
chapter.show(1 - by_slide)

# %% [markdown]
# ## Beside the paper
#
# The paper's figures come from measured composites of 71 tissues. A virtual slide can show that
# they are plausible, but cannot reproduce them.

# %% tags=["drift"]
chapter.compare("05_composites", globals(), experiment.cells)

# %% [markdown]
# ## Takeaways
#
# - $Y = AX$ is the best case. Counting noise, background and uneven conjugates each cost accuracy.
# - Channels can correlate almost perfectly with the ideal while a weak protein decodes badly, so
#   judge a panel by its worst protein.
# - Co-stain one slide before a study. It tells you whether to fix the staining or the dictionary,
#   and `cisi calibrate` can fit the real mixing from it.
#
# ## Exercises
#
# **Exercise 1 (derive).** Co-stained "truth" is a noisy measurement too. A protein has the mean
# $\mu$ and the variance $v$ over the cells, in counts per pixel, and its ions are counted over $n$
# pixels. Derive the highest r that a perfect decoder can score against that count.
#
# <details><summary>Hint</summary>
#
# A Poisson count's variance equals its mean, so counting adds $x / n$ of variance to a cell at the
# level $x$. The added noise is uncorrelated with $x$.
#
# </details>


# %% tags=["exercise"]
def ceiling(mean, variance, n_pixels):
    return ...


# %% tags=["solution"]
def ceiling(mean, variance, n_pixels):
    return np.sqrt(variance / (variance + mean / n_pixels))


# %% tags=["check"]
rng = np.random.default_rng(seed)
level = rng.gamma(2, 0.05, 400_000)
simulated = [np.corrcoef(level, rng.poisson(n * level))[0, 1] for n in (10, 60)]
chapter.check([ceiling(level.mean(), level.var(), n) for n in (10, 60)], simulated, tolerance=0.01)

# %% [markdown]
# **Exercise 2 (implement).** Measure the slopes of the rays. Given the truth and one channel of a
# slide without noise or background, return the weight of each protein in that channel.
#
# <details><summary>Hint</summary>
#
# The channel is a weighted sum of the truth's columns, so this is a linear regression without an
# intercept. See `np.linalg.lstsq`.
#
# </details>


# %% tags=["exercise"]
def weights_in(channel, truth):
    return ...


# %% tags=["solution"]
def weights_in(channel, truth):
    return np.linalg.lstsq(truth, channel)[0]


# %% tags=["check"]
real_weights = barcodes.iloc[0] * rng.lognormal(0, 0.3, barcodes.shape[1])
proteins = rng.exponential(size=(1000, barcodes.shape[1]))
chapter.check(weights_in(proteins @ real_weights, proteins), real_weights)

# %% [markdown]
# **Exercise 3 (explore).** Does the looser tolerance pay? Decode the composites at 0.002, 0.02 and
# 0.2. Set below the noise, the tolerance makes the lasso fit noise; set far above, it drops the
# weaker proteins.

# %% tags=["solution"]
scores = {}
for tolerance in (0.002, 0.02, 0.2):
    decoder = experiment.fit(sensing.LassoDecoder(barcodes, experiment.dictionary, tolerance, 200))
    scores[tolerance] = sensing.protein_correlations(truth, decoder.predict(composites))
pd.DataFrame(scores).rename_axis(columns="Tolerance").agg(["mean", "min"]).round(2)

# %% [markdown]
# ## References
#
# - *Compressed sensing expands the multiplexity of imaging mass cytometry* (the CISI-IMC paper).
#   Data and code: [BodenmillerGroup/CISI-IMC](https://github.com/BodenmillerGroup/CISI-IMC)
