# ---
# jupyter:
#   cisi:
#     quick: {max_values: 16000, n_trials: 2, n_dictionaries: 2}
# ---

# %% [markdown]
# # Why 8 channels can hold 16 proteins

# %% tags=["parameters"]
data = "cisi-imc"  # a name from the catalog, or the path of your own cell table
max_values = 160_000  # cells times markers; larger tables are subsampled
n_dictionaries = 5  # each learned from another random start
n_trials = 10  # random barcode matrices for each row of the phase diagram
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from sklearn.linear_model import orthogonal_mp

from cisi_helpers import plots
from cisi_helpers.book import chapter
from cisi_helpers.datasets import barcodes_and_dictionary
from cisi_helpers.sensing import (
    SMAF,
    LassoDecoder,
    check_cells,
    compress,
    decoding_scores,
    fit_models,
    omp,
    protein_correlations,
    random_barcodes,
    sparse_code,
    split_cells,
)

cells = chapter.load_proteins(data)

# %% [markdown]
# ![Composite channels of a duct, decoded proteins, and the truth](../book/_static/decoded.png)
#
# This is where the book leads: six channels in, sixteen proteins out, in
# [Decoding images](18_decoding_images.ipynb). The tissue is real (Risom et al., 2022), and the
# composites are simulated from its images. This chapter starts with single cells.
#
# **Time:** about 60 minutes. **You will learn to**
#
# - write a barcoded stain as the matrix product $Y = AX$;
# - say why least squares cannot undo it, and why sparsity can;
# - write two sparse solvers, orthogonal matching pursuit and the lasso path;
# - decode cells with a dictionary of protein modules;
# - read coherence and a phase diagram as limits on compression.
#
# ## Two antibodies, one metal
#
# Imaging mass cytometry ([IMC](../book/glossary.md#imc)) tells antibodies apart by the metal
# isotope on each, and has about 40 isotopes to give out. Composite in situ imaging
# ([CISI](../book/glossary.md#cisi)) lets antibodies share. Each gets a
# [barcode](../book/glossary.md#barcode), a set of one or two isotopes, and each
# [channel](../book/glossary.md#channel) records the sum of the antibodies that carry its isotope.
# For a cell with protein amounts $x$, these [composite](../book/glossary.md#composite) channels
# read
#
# $$y = Ax,$$
#
# where the barcode matrix $A$ has a row per channel and a column per protein. With a column per
# cell, that is the paper's $Y = AX$. Our tables have a *row* per cell, so the code says `X @ A.T`.
#
# Start with five invented cells and six proteins.

# %%
proteins = ["CD3", "CD4", "CD8a", "CD20", "CD68", "SMA"]
toy_cells = pd.DataFrame(0.0, ["T helper", "T killer", "B", "Macrophage", "Fibroblast"], proteins)
toy_cells.loc["T helper", ["CD3", "CD4"]] = 4
toy_cells.loc["T killer", ["CD3", "CD8a"]] = 3
toy_cells.loc["B", "CD20"] = 5
toy_cells.loc["Macrophage", "CD68"] = 4
toy_cells.loc["Fibroblast", "SMA"] = 3

# %% [markdown]
# Four channels make six pairs. Each protein gets one pair, with half of its antibody in each.

# %%
toy_barcodes = pd.DataFrame(0.0, ["a", "b", "c", "d"], proteins)
for protein, pair in zip(proteins, ["ab", "cd", "ac", "ad", "bc", "bd"], strict=True):
    toy_barcodes.loc[list(pair), protein] = 0.5
toy_composites = toy_cells @ toy_barcodes.T

# %% tags=["hide-input"]
steps = {"Proteins X": toy_cells, "Barcodes A": toy_barcodes, "Channels Y": toy_composites}
plots.heatmap(steps, "Barcodes mix six proteins into four channels", label="Amount", decimals=1)
plots.footnote("Invented cells")
plt.show()

# %% [markdown]
# ## Four equations, six unknowns
#
# To get the proteins back we must solve four equations for six unknowns, which leaves endless
# answers. The T helper cell reads 2 in every channel. So would a cell with CD20 and CD68 at 4
# each. No algebra can separate the two, but a biologist can: the second cell does not occur.
#
# We write that knowledge down as a [dictionary](../book/glossary.md#dictionary) $U$. Its
# [modules](../book/glossary.md#module) are the groups of proteins that do occur together, and a
# cell is a sum of a few of them, $x = Uw$. The weights $w$ are
# [sparse](../book/glossary.md#sparse): most are zero. Among all weights that explain the channels
# to within an error budget $\varepsilon$, we take those with the least sum:
#
# $$\min_{w \ge 0} \sum_j w_j \quad \text{such that} \quad
# \lVert y - AUw \rVert^2 \le \varepsilon.$$
#
# The decoded cell is then $\hat x = Uw$. This is a form of the [lasso](../book/glossary.md#lasso),
# and recovering many values from few measurements in this way is
# [compressed sensing](../book/glossary.md#compressed-sensing). One module that explains everything
# costs less than several that explain a part each, so most weights come out as exactly zero.
#
# `sparse_code` solves the lasso, and we write it out below. Compare it with least squares, which
# picks the answer with the smallest sum of *squares*.

# %%
least_squares = (toy_composites @ np.linalg.pinv(toy_barcodes).T).set_axis(proteins, axis=1)

toy_modules = np.sign(toy_cells.to_numpy())
toy_modules /= np.linalg.norm(toy_modules, axis=1, keepdims=True)
weights = sparse_code(toy_composites, toy_modules @ toy_barcodes.to_numpy().T, max_error=1e-6)
toy_decoded = pd.DataFrame(weights @ toy_modules, toy_cells.index, proteins)

# %% tags=["hide-input"]
answers = {"Least squares": least_squares, "Lasso with modules": toy_decoded}
title = "Least squares invents proteins; the sparse answer is the true one"
plots.heatmap(answers, title, label="Decoded amount", diverging=True, decimals=1, height=2.8)
plots.footnote("Invented cells")
plt.show()

# %% [markdown]
# ## Are real cells sparse?
#
# The toy worked because every cell was a single module. Real cells have background, and signal
# from their neighbours. So we learn a dictionary from training cells with
# [SMAF](../book/glossary.md#smaf), the subject of the [next chapter](02_tuning_smaf.ipynb), and
# test it on [held-out](../book/glossary.md#held-out) cells that it has not seen.

# %%
split = split_cells(cells, max_cells=max_values // cells.n_vars, random_state=seed)
smaf = SMAF(random_state=seed).fit(split.training)
dictionary, truth = smaf.dictionary_, check_cells(split.held_out, cells.var_names)
basis = f"{len(truth):,} held-out cells"
chapter.say(
    f"{split.describe()} SMAF found {len(dictionary)} modules for {cells.n_vars} proteins. "
    f"Negative training values set to zero: {smaf.n_clipped_:,}."
)

# %% [markdown]
# How much of a cell is left if it may keep only $k$ modules? Trying every set of $k$ would take too
# long, so orthogonal matching pursuit ([OMP](../book/glossary.md#omp)) is greedy. It takes the
# module that best matches the *residual*, the part of the cell that is still unexplained. Then it
# refits all the modules taken so far by least squares, and repeats. The modules have unit length,
# so a dot product measures the match.


# %%
def matching_pursuit(x, modules, k):
    weights, chosen = np.zeros(len(modules)), []
    for _ in range(k):
        residual = x - weights @ modules
        chosen.append(np.abs(modules @ residual).argmax())
        weights[chosen] = np.linalg.lstsq(modules[chosen].T, x)[0]
    return weights


# %% [markdown]
# The package's `omp` does this for many cells at once. We put all proteins on one scale, as SMAF
# does, and compare the two on 100 cells.

# %%
scaled = truth.to_numpy() / smaf.scale_
by_hand = np.array([matching_pursuit(x, smaf.components_, 3) for x in scaled[:100]])
omp_gap = np.abs((by_hand - omp(scaled[:100], smaf.components_, 3)) @ smaf.components_).max()
print(f"Largest difference between the two fits: {omp_gap:.6f}")

# %% [markdown]
# Now we can answer the question, for modules and for single proteins. We measure what is kept as
# *energy*, the sum of squares.

# %%
counts = pd.RangeIndex(1, min(cells.n_vars, 8) + 1, name="Proteins or modules kept per cell")
kept = pd.DataFrame(index=counts)
for name, parts in {"Proteins": np.eye(cells.n_vars), "Modules": smaf.components_}.items():
    errors = [((scaled - omp(scaled, parts, k) @ parts) ** 2).sum() for k in counts]
    kept[name] = 1 - np.array(errors) / (scaled**2).sum()

# %% tags=["hide-input"]
title = f"Three modules per cell keep {kept.loc[3, 'Modules']:.0%} of the energy"
figure, ax = plots.subplots(title, height=3)
sns.lineplot(kept, markers=True, errorbar=None, ax=ax).set(ylabel="Share of energy kept")
plots.footnote(basis)
chapter.show(kept)

# %% [markdown]
# The faster these curves rise, the fewer numbers it takes to describe a cell, and the fewer
# channels we need. Much of the sparsity is already there in single proteins when a panel is made
# of lineage markers. Modules add the knowledge of which proteins go together.
#
# ## One cell's lasso path
#
# Now we compress the held-out cells. For the authors' cells we take their published barcodes,
# which were chosen on all their tissues. Other tables get a set chosen on the training cells, as in
# [Selecting barcodes](03_selecting_barcodes.ipynb). The decoder never sees a module itself, only
# its image in the channels.

# %%
barcodes, _ = barcodes_and_dictionary(split.training, random_state=seed)
composites = compress(truth, barcodes)  # Y = AX
compressed_modules = compress(dictionary, barcodes)  # AU
energies = (composites**2).sum(axis=1)

# %% [markdown]
# To solve the lasso, start with a budget so large that all weights are zero, and shrink it. Call a
# compressed module's dot product with the residual its *match*. At the best weights, all modules
# in use have the same match $\lambda$, and no other has more. If one had, moving a little weight to
# it would lower the error at no cost.
#
# So the weights in use must move in the direction that lowers all their matches equally fast. They
# follow a straight line until one of three things happens: another module's match catches up and
# it joins, a weight falls to zero and its module leaves, or $\lambda$ reaches zero. This is the
# homotopy method, a close relative of least angle regression (Efron et al. 2004).


# %%
def lasso_path(y, modules):
    """The weights at each corner of the path, from none at all to the closest fit."""
    path, active = [np.zeros(len(modules))], np.arange(len(modules)) == (modules @ y).argmax()
    while (matches := modules @ (y - path[-1] @ modules)).max() > 1e-9 * (modules @ y).max():
        direction, used = np.zeros(len(modules)), modules[active]
        direction[active] = np.linalg.lstsq(used @ used.T, np.ones(len(used)))[0]
        gains = 1 - modules @ (direction @ modules)  # how fast each match catches up
        joining, leaving = ~active & (gains > 1e-9), active & (direction < 0)

        steps = np.full(len(modules), matches.max())  # until λ reaches zero
        steps[joining] = (matches.max() - matches[joining]) / gains[joining]
        steps[leaving] = -path[-1][leaving] / direction[leaving]
        path.append(path[-1] + min(steps.min(), matches.max()) * direction)
        active[steps.argmin()] = not active[steps.argmin()]
    return np.array(path)


# %% [markdown]
# We follow one bright cell. Each corner leaves some error, and `sparse_code` should find the same
# weights when it is given that error as its budget.

# %%
y = composites.iloc[np.argsort(energies.to_numpy())[int(0.9 * len(energies))]].to_numpy()
modules = compressed_modules.to_numpy()
path = lasso_path(y, modules)
errors = ((y - path @ modules) ** 2).sum(axis=1)
path_gap = np.abs(path - sparse_code([y] * len(path), modules, errors)).max()
print(f"Largest difference in any weight, over {len(path)} corners: {path_gap:.6f}")

# %% tags=["hide-input"]
main = dictionary.idxmax(axis=1).where(dictionary.max(axis=1) > dictionary.sum(axis=1) / 2, "mixed")
names = [f"{module}: {protein}" for module, protein in main.items()]
corners = pd.DataFrame(path, pd.Index(path.sum(axis=1), name="Sum of the weights"), names)
corners = corners.loc[:, corners.max() > 1e-9].rename_axis(columns="Module: main protein")
left = pd.Series(errors / errors[0], corners.index, name="Share of energy unexplained")
title = "As the error shrinks, modules join one by one"
figure, (top, bottom) = plots.subplots(title, 2, 1, height=4.8, sharex=True, height_ratios=[2, 1])
colours = plots.category_colours(corners.columns)
sns.lineplot(corners, palette=colours, dashes=False, marker="o", ms=4, errorbar=None, ax=top)
top.set(ylabel="Weight")
sns.move_legend(top, "upper left", ncols=2, fontsize=8)
sns.scatterplot(left, color="black", ax=bottom).set(ylabel="Share of energy\nunexplained")
plots.footnote("Simulated composites of one held-out cell; dots mark the corners")
chapter.show(corners.join(left).reset_index(), decimals=3)

# %% [markdown]
# The first few modules explain most of the energy, and the later ones mop up small remainders. A
# weight can also fall again, when newcomers explain its part more cheaply.
# The budget decides where on this path we stop. [Solving the lasso](20_solving_the_lasso.ipynb)
# races this method against others.
#
# ## The whole method on one page
#
# Decoding is now two lines. Each cell gets a budget of 0.2% of its energy, a share that is called
# the [tolerance](../book/glossary.md#tolerance).

# %%
weights = sparse_code(composites, compressed_modules, 0.002 * energies)  # W
decoded = pd.DataFrame(weights, truth.index, dictionary.index) @ dictionary  # UW

# %% [markdown]
# The figure follows a few cells through those steps: for each protein, the held-out cell at its
# 99th percentile. Read it row by row, and compare the first panel with the last.

# %% tags=["hide-input"]
examples = np.argsort(truth.to_numpy(), axis=0, kind="stable")[int(0.99 * len(truth))]
numbers = pd.RangeIndex(1, len(examples) + 1, name="cell")
stages = {
    "True proteins X": truth.iloc[examples].set_axis(numbers).T,
    "Barcodes A": barcodes.T,
    "Channels Y = AX": composites.iloc[examples].set_axis(numbers).T,
    "Dictionary U": dictionary.T,
    "Weights W": pd.DataFrame(weights[examples], numbers, dictionary.index).T,
    "Decoded proteins UW": decoded.iloc[examples].set_axis(numbers).T,
}
title = f"From {cells.n_vars} proteins to {len(barcodes)} channels, and back"
relative = {name: stage / stage.max(axis=None) for name, stage in stages.items()}
plots.heatmap(relative, title, label="Share of the panel's largest value", columns=2, height=9.5)
plots.footnote(f"Simulated composites of {len(examples)} held-out cells")
plt.show()

# %% [markdown]
# ## How well does it decode?
#
# `LassoDecoder` wraps those lines. The paper scores a decoder by Pearson's $r$ between true and
# decoded values, in three ways:
#
# - [mean r](../book/glossary.md#mean-r) correlates each *protein* across the cells, and averages
#   over the proteins;
# - **worst r** is that of the worst protein;
# - [cell r](../book/glossary.md#cell-r) correlates each *cell* across its proteins, and averages
#   over the cells. It asks whether a cell's profile has the right shape.
#
# We set it beside two simpler decoders: least squares, and the lasso with one module per protein,
# which knows that cells are sparse but not what goes together.

# %%
single_proteins = pd.DataFrame(np.eye(cells.n_vars), columns=truth.columns)
inverse = pd.DataFrame(np.linalg.pinv(barcodes).T, barcodes.index, barcodes.columns)
results = {
    "Least squares": composites @ inverse,
    "Lasso, single proteins": LassoDecoder(barcodes, single_proteins, 0.002).predict(composites),
}

# %% [markdown]
# SMAF starts from a random guess, and one dictionary may be lucky. A fair score is the average over
# several, none of which has seen the held-out cells.

# %%
others = {start: SMAF(random_state=start) for start in range(seed + 1, seed + n_dictionaries)}
by_seed = {}
for start, model in ({seed: smaf} | fit_models(others, split.training)).items():
    decoder = LassoDecoder(barcodes, model.dictionary_, tolerance=0.002)
    by_seed[f"Lasso, modules of seed {start}"] = decoder.predict(composites)
scores = pd.DataFrame({name: decoding_scores(truth, x) for name, x in (results | by_seed).items()})
scores.T.round(2)

# %% [markdown]
# Protein by protein, we can see where the dictionaries disagree.

# %%
r = pd.DataFrame({name: protein_correlations(truth, x) for name, x in (results | by_seed).items()})
seeds_r = scores.loc["mean r", list(by_seed)]
print(f"With modules, mean r is {seeds_r.mean():.2f} ({seeds_r.min():.2f} to {seeds_r.max():.2f})")

# %% tags=["hide-input"]
title = (
    f"Mean r is {r.iloc[:, 0].mean():.2f} by least squares and {seeds_r.mean():.2f} with modules"
)
bars = r.melt(var_name="Decoder", value_name="r", ignore_index=False).reset_index(names="Protein")
bars["Decoder"] = bars["Decoder"].str.replace(r" of seed \d+", "", regex=True)
figure, ax = plots.subplots(title, height=3.8)
look = {"palette": [plots.LIGHT_GREY, plots.SKY, plots.BLUE], "err_kws": {"linewidth": 1}}
sns.barplot(bars, x="Protein", y="r", hue="Decoder", errorbar=("pi", 100), ax=ax, **look)
sns.move_legend(ax, "lower center", bbox_to_anchor=(0.5, 1), ncols=3, title=None)
ax.set(xlabel="", ylabel="Pearson's r")
plots.footnote(f"Simulated composites of {basis}; lines span {n_dictionaries} dictionaries")
chapter.show(r)

# %% [markdown]
# That average is the baseline which [a later chapter](07_better_decoders.ipynb) sets out to beat.
#
# ## Coherence: which modules look alike?
#
# If two compressed modules point the same way, no data can say which one is present. The
# [coherence](../book/glossary.md#coherence) $\mu$ is the largest cosine between any two. It gives a
# *recovery guarantee*: with compressed modules of equal length and no noise, every cell of $k$
# modules comes back exactly when
#
# $$k < \tfrac{1}{2}\left(1 + 1/\mu\right).$$
#
# [When sparse recovery works](19_sparse_recovery.ipynb) has the proof.


# %%
def cosines(modules):
    unit = modules.to_numpy() / np.linalg.norm(modules, axis=1, keepdims=True)
    return (unit @ unit.T)[np.triu_indices(len(unit), 1)]


pairs = pd.DataFrame({"Modules U": cosines(dictionary)})
pairs["Compressed AU"] = cosines(compressed_modules)
coherence = pairs["Compressed AU"].max()

# %% tags=["hide-input"]
before, after = pairs.mean()
title = f"Compression takes the mean cosine between modules from {before:.2f} to {after:.2f}"
figure, ax = plots.subplots(title, height=2.8)
sns.histplot(pairs, bins=20, linewidth=0, ax=ax).set(xlabel="Cosine", ylabel="Pairs of modules")
plots.footnote(f"One dictionary, learned from {split.training.n_obs:,} cells")
plt.show()
chapter.say(
    f"The coherence is {coherence:.2f}, so the guarantee needs k < {(1 + 1 / coherence) / 2:.1f}. "
    f"Our decoded cells use {(weights > 1e-9).sum(axis=1).mean():.1f} modules on average."
)

# %% [markdown]
# That guarantee is about the worst case, and real dictionaries rarely earn it. Two things make
# practice kinder. Modules that look alike are often alike in their proteins too, so that mixing
# them up costs little. And most cells are not the worst case.
#
# ## A phase diagram: the typical case
#
# Draw random barcodes and simulated cells with $k$ random proteins switched on, and count how
# often the lasso returns the cell exactly. No real data enter here.


# %%
def recovery(n_proteins, n_channels, active, rng):
    """The share of cells that come back exactly, for each number of active proteins."""
    k = np.repeat(active, 20)[:, None]
    successes = []
    for _ in range(n_trials):
        mixing = random_barcodes(range(n_proteins), n_channels, random_state=rng).to_numpy().T
        is_on = rng.permuted(np.arange(n_proteins) < k, axis=1)
        x = is_on * rng.uniform(1, 2, is_on.shape)
        successes.append(np.abs(sparse_code(x @ mixing, mixing, 1e-10) - x).max(axis=1) < 0.01)
    return pd.Series(np.mean(successes, axis=0)).groupby(k.ravel()).mean()


# %% [markdown]
# A [phase diagram](../book/glossary.md#phase-diagram) maps that share over the numbers of channels
# and of active proteins. We draw one for a small panel and one for a large.

# %%
rng = np.random.default_rng(seed)
diagrams = {}
for size, step in ((16, 1), (80, 5)):
    active, channels = np.arange(1, 11) * step, np.arange(14, 5, -1) * step
    rows = pd.DataFrame({m: recovery(size, m, active, rng) for m in channels}).T
    diagrams[f"{size} proteins"] = rows.rename_axis(index="Channels", columns="Active proteins")

# %% tags=["hide-input"]
title = "Exact recovery needs several channels per active protein"
plots.heatmap(diagrams, title, label="Share of cells recovered", limits=(0, 1))
plots.footnote(f"Simulated: {20 * n_trials} cells per square")
plt.show()
small, large = diagrams["16 proteins"].loc[8], diagrams["80 proteins"].loc[40]
chapter.say(
    f"With 16 proteins in 8 channels, {small[2]:.0%} of cells with two active proteins come back "
    f"exactly, and {small[5]:.0%} of those with five. With 80 in 40, {large[5]:.0%} of cells with "
    "five do."
)

# %% [markdown]
# Success gives way to failure along a boundary, a pattern that is found throughout compressed
# sensing (Donoho and Tanner 2009). What counts is the number of things that are *on in one cell*,
# far more than the size of the panel. Lineage markers therefore compress well. Markers that are
# present in every cell, such as housekeeping or signalling proteins, use up a channel each.
#
# ## Beside the paper
#
# The paper explains the method with schematics, which hold no result to reproduce. So most of
# these claims are our own.

# %%
chapter.compare("01_why_compression", globals(), cells)

# %% [markdown]
# ## Takeaways
#
# - A barcoded stain measures $Y = AX$, with fewer channels than proteins.
# - The missing equations are replaced by prior knowledge: amounts are not negative, and a cell is
#   a sum of a few known modules.
# - OMP takes modules greedily. The lasso path lets them join and leave as the error shrinks.
# - A combination of proteins that the dictionary has not seen may be decoded as one that it has.
# - The channels you need depend on how many modules are active in one cell.
#
# ## Exercises
#
# **Exercise 1 (derive).** A cell is exactly one module with weight 1, and the dictionary holds no
# other. The budget is a share $t$ of the cell's energy. Derive the weight that the lasso returns.
# How much of the protein does the paper's tolerance for real slides, 0.02, give away?
#
# <details><summary>Hint</summary>
#
# With weight $w$ the residual is $(1 - w)\,y$. The lasso spends its whole budget.
#
# </details>


# %% tags=["exercise"]
def shrunk_weight(t):
    return ...


# %% tags=["solution"]
def shrunk_weight(t):
    # (1 - w)² |y|² = t |y|². A tolerance of 0.02 costs 14%, which Pearson's r does not notice.
    return 1 - np.sqrt(t)


# %% tags=["check"]
tolerances = np.array([0.002, 0.02, 0.2])
solved = sparse_code([y] * 3, [y], tolerances * (y @ y)).ravel()
chapter.check([shrunk_weight(t) for t in tolerances], solved)

# %% [markdown]
# **Exercise 2 (implement).** Change matching pursuit so that it stops as the lasso does: not after
# $k$ modules, but as soon as the squared length of the residual is within a budget.
#
# <details><summary>Hint</summary>
#
# Turn the `for` loop of `matching_pursuit` into a `while` loop, and update the residual last.
#
# </details>


# %% tags=["exercise"]
def pursue_to_budget(x, modules, budget):
    return ...


# %% tags=["solution"]
def pursue_to_budget(x, modules, budget):
    weights, chosen, residual = np.zeros(len(modules)), [], x
    while residual @ residual > budget:
        chosen.append(np.abs(modules @ residual).argmax())
        weights[chosen] = np.linalg.lstsq(modules[chosen].T, x)[0]
        residual = x - weights @ modules
    return weights


# %% tags=["check"]
drawn = np.random.default_rng(seed).normal(size=(31, 12))
drawn /= np.linalg.norm(drawn, axis=1, keepdims=True)
by_scikit_learn = [orthogonal_mp(drawn[1:].T, drawn[0], tol=budget) for budget in (0.3, 0.01)]
answers = [pursue_to_budget(drawn[0], drawn[1:], budget) for budget in (0.3, 0.01)]
chapter.check(answers, by_scikit_learn)

# %% [markdown]
# **Exercise 3 (explore).** A B cell overlaps a macrophage, and the pair is segmented as one cell
# with CD20 and CD68 at 4 each. What does the toy decoder report?

# %% tags=["solution"]
doublet = pd.DataFrame({"CD20": [4.0], "CD68": [4.0]}).reindex(columns=proteins, fill_value=0)
toy_decoder = LassoDecoder(toy_barcodes, pd.DataFrame(toy_modules, columns=proteins), 1e-6)
report = toy_decoder.predict(compress(doublet, toy_barcodes)).iloc[0]
chapter.say(
    f"It reports CD3 at {report['CD3']:.1f} and CD4 at {report['CD4']:.1f}: a T helper cell that "
    "fits the channels perfectly and is not there. Good barcodes keep such coincidences for "
    "combinations that are rare in tissue."
)

# %% [markdown]
# ## References
#
# - *Compressed sensing expands the multiplexity of imaging mass cytometry* (the CISI-IMC paper).
#   Data and code: [BodenmillerGroup/CISI-IMC](https://github.com/BodenmillerGroup/CISI-IMC)
# - Cleary et al. (2021). Compressed sensing for highly efficient imaging transcriptomics.
#   *Nature Biotechnology* 39, 936–942.
#   [doi:10.1038/s41587-021-00883-x](https://doi.org/10.1038/s41587-021-00883-x)
# - Donoho and Tanner (2009). Observed universality of phase transitions in high-dimensional
#   geometry, with implications for modern data analysis and signal processing. *Philosophical
#   Transactions of the Royal Society A* 367, 4273–4293.
#   [doi:10.1098/rsta.2009.0152](https://doi.org/10.1098/rsta.2009.0152)
# - Efron, Hastie, Johnstone and Tibshirani (2004). Least angle regression. *Annals of Statistics*
#   32, 407–499. [doi:10.1214/009053604000000067](https://doi.org/10.1214/009053604000000067)
