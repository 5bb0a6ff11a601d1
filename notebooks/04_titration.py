# ---
# jupyter:
#   cisi:
#     quick: {max_values: 9600, n_iterations: 10, n_candidates: 6}
# ---

# %% [markdown]
# # Antibody titration

# %% tags=["parameters"]
data = "cisi-imc"  # a name from the catalog, or the path of your own cell table
n_channels = None  # None takes half as many channels as markers
spread = 25  # of the simulated untitrated panel: its strongest antibody over its weakest
n_candidates = 40  # random barcode matrices behind each score
n_iterations = 100  # of SMAF
max_values = 110_000  # cells times markers; larger tables are subsampled
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from sklearn.model_selection import train_test_split

from cisi_helpers import plots
from cisi_helpers.book import chapter
from cisi_helpers.sensing import (
    SMAF,
    check_training,
    draw_candidates,
    fit_models,
    normalise_proteins,
    paper_conditions,
    score_candidates,
    score_models,
    subsample,
    summarise_candidates,
    twofold_channels,
)

cells = chapter.load_proteins(
    data, "Composites and changes of concentration are simulated", rescale=False
)

# %% [markdown]
# **Time:** about 30 minutes. **You will learn to**
#
# - explain why a dim antibody suffers in a shared channel;
# - simulate a change of concentration from cells that you already have;
# - titrate to a target that holds from one tissue to the next.
#
# ## Brightness matters once channels are shared
#
# [Titration](../book/glossary.md#titration) is the choice of each antibody's concentration. In
# ordinary imaging mass cytometry a dim marker has a channel to itself, and you can rescale it
# afterwards. In a [composite](../book/glossary.md#composite) channel it is added to brighter ones
# first, and no rescaling can undo a sum. A decoding error of 5% of a bright protein is 50% of one
# that is ten times dimmer.
#
# There is a second reason. [SMAF](02_tuning_smaf.ipynb) learns its
# [dictionary](../book/glossary.md#dictionary) from proteins scaled to equal length, and the decoder
# applies it to unscaled channels. The proportions within a module are right only if the proteins
# really are about equally bright.
#
# As the paper does, we learn a dictionary from three quarters of the cells and score on the rest.

# %%
expression, n_clipped = check_training(subsample(cells, max_values // cells.n_vars, seed))
training, held_out = train_test_split(expression, test_size=0.25, random_state=seed)
dictionary = SMAF(n_iterations=n_iterations, random_state=seed).fit(training).dictionary_
basis = f"Composites simulated from {len(held_out):,} held-out cells"
print(f"{len(training):,} cells to train on and {len(held_out):,} to score on")
print(f"Negative values set to zero: {n_clipped:,}")

# %% [markdown]
# To score a stain, we compress its cells with random [barcodes](../book/glossary.md#barcode),
# decode them, and correlate each protein with its truth. Each barcode matrix gives a
# [mean r](../book/glossary.md#mean-r) over the proteins, and the r of its worst protein.

# %%
n_channels = n_channels or twofold_channels(cells.n_vars)
candidates = draw_candidates(expression.columns, n_channels, n_candidates, random_state=seed)


def simulate(stain):
    return summarise_candidates(score_candidates(candidates, stain, dictionary))


simulate(held_out).head(3).round(2)

# %% [markdown]
# ## Spoil the titration
#
# Below saturation, changing a concentration multiplies one protein in every cell. That is easy to
# simulate, and it leaves the dictionary as it is, since SMAF scales the factor away. The authors'
# public cells were stained after titration. To see what that bought, we give each antibody a
# random strength.

# %%
rng = np.random.default_rng(seed)
strengths = np.geomspace(spread**-0.5, spread**0.5, cells.n_vars)
stains = {"As stained": held_out, "Untitrated (simulated)": held_out * rng.permutation(strengths)}

# %% [markdown]
# We measure a protein's brightness as its root mean square over the cells, which is proportional
# to the length of its column. Does it predict how well the protein is decoded?


# %%
def brightness(stain):
    return np.sqrt((stain**2).mean())


proteins = {}
for name, stain in stains.items():
    r = score_candidates(candidates, stain, dictionary).mean()
    relative = brightness(stain) / brightness(stain).median()
    proteins[name] = pd.DataFrame({"Brightness / median": relative, "r": r})
proteins = pd.concat(proteins, names=["Stain", "Protein"])

# %% tags=["hide-input"]
before, after = (proteins.loc[name, "r"].mean() for name in stains)
figure, ax = plots.subplots(f"Uneven antibodies take the mean r from {before:.2f} to {after:.2f}")
sns.scatterplot(proteins, x="Brightness / median", y="r", hue="Stain", style="Stain", s=50, ax=ax)
ax.set(xscale="log", ylabel="r, averaged over barcodes")
plots.footnote(basis)
chapter.show(proteins)

# %% [markdown]
# Each point is a protein. The bright ones hardly notice their neighbours; the dim ones pay.
#
# ## Even it out, step by step
#
# The paper imitates titration by blending the cells $X$ with a copy $\tilde X_1$ in which all
# proteins have the same length:
#
# $$\tilde X_{wt} = wt \, \tilde X_1 + (1 - wt) \, X.$$
#
# A weight of 0 is the stain as it was, and 1 is a perfectly even panel.

# %%
weights = [0, 0.25, 0.5, 0.75, 1]
blends = {
    (name, weight): simulate(normalise_proteins(stain, weight)).median()
    for name, stain in stains.items()
    for weight in weights
}
blends = pd.DataFrame(blends).T.reset_index(names=["Stain", "Normalisation weight"])

# %% tags=["hide-input"]
start, end = blends.loc[blends["Stain"] == "As stained", "worst r"].iloc[[0, -1]]
title = f"An even panel reaches a worst r of {end:.2f}, against {start:.2f} as stained"
figure, axes = plots.subplots(title, 1, 2)
for ax, score in zip(axes, ["mean r", "worst r"], strict=True):
    sns.lineplot(blends, x="Normalisation weight", y=score, hue="Stain", marker="o", ax=ax)
    ax.set(ylabel=f"{score.capitalize()}, median over barcodes")
plots.footnote(basis)
chapter.show(blends)

# %% [markdown]
# ## A target that a lab can hit
#
# Equal length is a poor target at the bench. A protein's length depends on how bright its positive
# cells are, and also on how many there are, which changes with the tissue. The paper therefore
# titrates until the *positive cells* of every marker are equally bright.
#
# We imitate that by taking the mean of a marker's brightest 1% of training cells as its positive
# level. Both targets are set on the training cells, and tried on the held-out ones.

# %%
positive = training.apply(lambda marker: marker.nlargest(len(marker) // 100).mean())
untitrated = [simulate(held_out * rng.permutation(strengths)) for _ in range(5)]
targets = {
    "Untitrated (simulated)": pd.concat(untitrated),
    "As stained": simulate(held_out),
    "Equal positive cells": simulate(held_out / positive),
    "Equal length": simulate(held_out / brightness(training)),
}
medians = pd.DataFrame({name: scores.median() for name, scores in targets.items()}).T

# %% tags=["hide-input"]
none, _, titrated, _ = medians["mean r"]
title = f"Titrating on positive cells gives a mean r of {titrated:.2f}; no titration, {none:.2f}"
outcomes = pd.concat(targets, names=["Target"]).reset_index("Target").reset_index(drop=True)
figure, axes = plots.subplots(title, 1, 2, height=2.8, sharey=True)
for ax, score in zip(axes, ["mean r", "worst r"], strict=True):
    sns.boxplot(outcomes, x=score, y="Target", color=plots.SKY, fliersize=2, ax=ax)
    ax.set(xlabel=f"{score.capitalize()} of a barcode matrix", ylabel="")
plots.footnote(basis)
chapter.show(medians.add_prefix("median of "))

# %% [markdown]
# The same numbers give a first guess for the next titration: the factor by which each marker's
# signal should change to meet the median. Signal is not proportional to concentration near
# saturation, and background rises with it, so check the result on a slide.

# %%
doublings = np.log2(positive.median() / positive).rename("Change needed (doublings)")
title = f"The positive cells of these markers differ {positive.max() / positive.min():.1f}-fold"
figure, ax = plots.subplots(title, height=3)
sns.barplot(doublings, ax=ax).set(xlabel="")
plots.footnote(f"{len(training):,} training cells")
chapter.show(doublings)

# %% [markdown]
# The paper also suggests dimming a marker whose cells are far more common than the others. We try
# that on the panel with equal positive cells, by halving the marker with the greatest length.

# %%
even = held_out / positive
common = brightness(training / positive).idxmax()
dimmed = simulate(even * np.where(even.columns == common, 0.5, 1)).median()
pd.DataFrame({"Even": medians.loc["Equal positive cells"], f"{common} halved": dimmed}).round(3)

# %% [markdown]
# ## Which dictionary tolerates an uneven panel?
#
# Titration is never perfect, so the paper also asks how the dictionaries of its
# [12 SMAF conditions](02_tuning_smaf.ipynb) fare as the weight rises. The first row is its choice.

# %%
models = fit_models(paper_conditions(n_iterations=n_iterations, random_state=seed), training)
by_weight = pd.DataFrame(columns=pd.Index([0, 0.5, 1], name="Normalisation weight"))
for weight in by_weight.columns:
    scores = score_models(models, candidates, normalise_proteins(held_out, weight))
    by_weight[weight] = scores["mean r"].median()
swing = by_weight.max(axis=1) - by_weight.min(axis=1)

# %% tags=["hide-input"]
title = f"Titration moves a condition's mean r by {swing.min():.2f} to {swing.max():.2f}"
limits = (by_weight.min(axis=None), by_weight.max(axis=None))
plots.heatmap(by_weight, title, label="Median of mean r", limits=limits, decimals=2, height=4)
plots.footnote(basis)
plt.show()

# %% [markdown]
# ## Beside the paper

# %%
chapter.compare("04_titration", globals(), cells)

# %% [markdown]
# ## Takeaways
#
# - In a shared channel, errors from bright proteins land on dim ones. Titration is part of the
#   decoder.
# - Aim for equal signal in the positive cells of every marker. Do not boost a marker only because
#   its cells are rare in the training tissue.
# - Titrate first, then stain the training set, then select barcodes.
# - A marker that cannot be made bright enough, or that must be measured exactly, belongs in a
#   channel of its own.
#
# ## Exercises
#
# **Exercise 1 (derive).** Two independent proteins share a channel, $y = x_1 + x_2$, and $x_2$ has
# $b$ times the standard deviation of $x_1$. With nothing else to go on, a linear decoder returns a
# multiple of $y$. Derive the correlation between $x_1$ and $y$ as a function of $b$.
#
# <details><summary>Hint</summary>
#
# Covariance is linear, and the variances of independent variables add.
#
# </details>


# %% tags=["exercise"]
def r_in_shared_channel(b):
    return ...


# %% tags=["solution"]
def r_in_shared_channel(b):
    # cov(x1, y) = var(x1), and var(y) = (1 + b²) var(x1).
    return 1 / np.sqrt(1 + b**2)


# %% tags=["check"]
x1, x2 = np.random.default_rng(seed).exponential(size=(2, 500_000))
simulated = [np.corrcoef(x1, x1 + b * x2)[0, 1] for b in (0.5, 1, 3)]
chapter.check([r_in_shared_channel(b) for b in (0.5, 1, 3)], simulated, tolerance=0.03)

# %% [markdown]
# **Exercise 2 (implement).** Write the paper's blend yourself. In $\tilde X_1$, every protein is
# scaled to the mean of the proteins' lengths.
#
# <details><summary>Hint</summary>
#
# `np.linalg.norm(stain, axis=0)` gives the length of each column.
#
# </details>


# %% tags=["exercise"]
def blend(stain, weight):
    return ...


# %% tags=["solution"]
def blend(stain, weight):
    lengths = np.linalg.norm(stain, axis=0)
    return weight * stain * lengths.mean() / lengths + (1 - weight) * stain


# %% tags=["check"]
chapter.check(blend(held_out, 0.3), normalise_proteins(held_out, 0.3))

# %% [markdown]
# **Exercise 3 (explore).** One antibody degrades to a quarter of its strength. Try each in turn,
# starting from equal positive cells. Who suffers: that protein, or the others?

# %% tags=["solution"]
baseline = score_candidates(candidates, even, dictionary).median()
own, others = [], []
for protein in even.columns[:16]:
    weak = even * np.where(even.columns == protein, 0.25, 1)
    change = score_candidates(candidates, weak, dictionary).median() - baseline
    own.append(change[protein])
    others.append(change.drop(protein).mean())
chapter.say(
    f"On average the weak protein's r changes by {np.mean(own):+.2f}, and that of the others by "
    f"{np.mean(others):+z.2f}. A failing antibody hardly shows in the mean r: watch each protein."
)

# %% [markdown]
# ## References
#
# - *Compressed sensing expands the multiplexity of imaging mass cytometry* (the CISI-IMC paper).
#   Data and code: [BodenmillerGroup/CISI-IMC](https://github.com/BodenmillerGroup/CISI-IMC)
