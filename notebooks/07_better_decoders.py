# ---
# jupyter:
#   cisi:
#     quick: {max_cells: 1200, n_steps: 25, n_trials: 80, fewer_channels: [], n_trees: 5}
# ---

# %% [markdown]
# # Better decoders and better barcodes

# %% tags=["parameters"]
data = "cisi-imc"  # a name from the catalog, or the path of your own cell table
max_cells = 12_000  # larger tables are subsampled
n_steps = 700  # training steps of each network; the package's default is longer
n_trials = None  # barcode matrices tried in each design: 8,000, or fewer for a large panel
fewer_channels = [2]  # how many channels to take away from the paper's panel, each in turn
n_trees = 40  # of the forest that predicts unmeasured markers
seed = 0

# %% tags=["hide-input"]
from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import seaborn as sns
from sklearn.ensemble import ExtraTreesRegressor

from cisi_helpers import plots, sensing
from cisi_helpers.book import chapter
from cisi_helpers.datasets import barcodes_and_dictionary
from cisi_helpers.sensing import SMAF, LassoDecoder, LearnedDecoder, compress, protein_correlations
from cisi_helpers.sensing.scores import pearson

cells = chapter.load_proteins(data)
chapter.require(cells.n_vars <= 200 and cells.n_obs >= 1000, "4 to 200 markers and 1,000 cells")

# %% [markdown]
# **Time:** about 60 minutes. **You will learn to**
#
# - say what the best possible decoder computes, and write a small network that approaches it;
# - test compression against simply measuring fewer markers;
# - search for barcodes by simulated annealing, and choose the number of channels;
# - check the interval around each decoded value.
#
# This chapter goes beyond the paper, and **everything in it rests on simulated composites**. We
# train briefly and score on one split. The [benchmarks](../book/benchmarks.md) train in full and
# hold out every tissue in turn.
#
# ## The baseline to beat
#
# We keep whole tissues [held out](../book/glossary.md#held-out), and compress their cells without
# noise. On the authors' cells, the [barcodes](../book/glossary.md#barcode) are the published ones.

# %%
split = sensing.split_cells(cells, max_cells=max_cells, random_state=seed)
training, held_out = split.training.to_df(), split.held_out.to_df()
barcodes, _ = barcodes_and_dictionary(split.training, random_state=seed)
composites, n_channels = compress(held_out, barcodes), len(barcodes)
groups = (
    "" if split.by == "cells" else f" of {split.held_out.obs[split.by[:-1]].nunique()} {split.by}"
)
basis = f"Composites simulated from {len(held_out):,} held-out cells{groups}"
print(split.describe())

# %% [markdown]
# The baseline is the [lasso](../book/glossary.md#lasso) of [chapter 1](01_why_compression.ipynb),
# whose [dictionary](../book/glossary.md#dictionary) has seen only the training cells, as our
# networks will have. [SMAF](../book/glossary.md#smaf) starts at random, so we fit it five times.

# %%
sample = sensing.subsample(
    split.training, 110_000 // cells.n_vars, seed
)  # keeps a wide panel quick
lassos = {
    s: LassoDecoder(barcodes, SMAF(random_state=s).fit(sample).dictionary_, tolerance=0.002)
    for s in range(seed, seed + 5)
}
by_lasso = {s: lasso.predict(composites) for s, lasso in lassos.items()}
lasso_r = pd.DataFrame({s: protein_correlations(held_out, x) for s, x in by_lasso.items()})
lasso_r.mean().to_frame("mean r").rename_axis("SMAF's seed").T.round(2)

# %% tags=["hide-input"]
chapter.say(
    f"The seed alone moves the mean r from {lasso_r.mean().min():.2f} to "
    f"{lasso_r.mean().max():.2f}, so one dictionary could flatter a rival or hide its gain. Our "
    f"baseline is the average of the five, {lasso_r.mean(axis=None):.2f}."
)

# %% [markdown]
# ## The sparsest answer is not the likeliest
#
# Many cells $x$ give the same channels $y = Ax$. The lasso picks the one with the least module
# activity. But the training cells tell us far more than which modules exist: how bright each tends
# to be, which occur together, how much background there is. The decoder with the smallest squared
# error, and so with the highest [Pearson's r](../book/glossary.md#mean-r), uses all of it:
#
# $$\hat{x}(y) = \mathrm{E}[\,x \mid y\,].$$
#
# This [posterior mean](../book/glossary.md#posterior-mean) is the average of all cells that could
# have given $y$, weighted by how common they are. We cannot write it down. But we can simulate as
# many pairs $(x, y)$ as we like, and a network that learns to predict $x$ from $y$ with the least
# squared error approaches exactly that average.
#
# ## A tiny decoder network
#
# First, the examples. A few thousand cells would soon be learned by heart, so we use
# [augmentation](../book/glossary.md#augmentation): each cell takes in part of another, as in
# crowded tissue, and each of its proteins is scaled at random.

# %%
rng, X = np.random.default_rng(seed), training.to_numpy()


def new_cells(n_cells=512):
    cell, neighbour = X[rng.integers(len(X), size=(2, n_cells))]
    overlap = rng.random((n_cells, 1)) ** 3
    return (cell + overlap * neighbour) * rng.lognormal(0, 0.3, cell.shape)


# %% [markdown]
# The network has one hidden layer. It does not state amounts outright. It gives each protein $p$ a
# positive score $z_p$, and each channel $c$ is divided among its proteins in proportion:
#
# $$\hat{x}_p = \sum_c y_c\, \frac{A_{cp}\, z_p}{\sum_q A_{cq}\, z_q}.$$
#
# So the answer is never negative, an empty cell stays empty, and no effort goes into learning
# that channels add up.


# %%
def network(weights, y, A):
    features = jnp.log(y / (y.mean(axis=1, keepdims=True) + 1e-9) + 0.1)
    hidden = jax.nn.relu(features @ weights["in"] + weights["bias"])
    z = jax.nn.softplus(hidden @ weights["out"]) + 1e-6
    return z * (y / (z @ A.T) @ A)


# %% [markdown]
# The loss is each protein's squared error, relative to its variance. JAX works out its gradient,
# and the Adam optimiser takes a step downhill.

# %%
adam = optax.adam(optax.linear_schedule(0.03, 0, n_steps))


@jax.jit
def step(weights, state, x, A):
    def loss(weights):
        return ((network(weights, x @ A.T, A) - x) ** 2 / (X.var(axis=0) + 1e-3)).mean()

    change, state = adam.update(jax.grad(loss)(weights), state)
    return optax.apply_updates(weights, change), state


# %% [markdown]
# Training repeats that step on fresh cells. We then decode the held-out cells.


# %%
def tiny_decoder(barcodes, width=64):
    A = barcodes[training.columns].to_numpy()
    shapes = {"in": (len(A), width), "bias": width, "out": (width, A.shape[1])}
    weights = {name: 0.1 * rng.standard_normal(shape, "f") for name, shape in shapes.items()}
    state = adam.init(weights)
    for _ in range(n_steps):
        weights, state = step(weights, state, new_cells(), A)
    decoded = jax.jit(network)(weights, held_out.to_numpy() @ A.T, A)
    return pd.DataFrame(np.asarray(decoded), held_out.index, held_out.columns)


# %% [markdown]
# The package's `LearnedDecoder` is the same idea with four layers. Its examples are also measured
# on slides with noise and faults, and it attends most to the proteins that it decodes worst. Ours
# should come close to it on these perfect composites.

# %% tags=["drift"]
learned = LearnedDecoder(barcodes, n_steps, random_state=seed).fit(training)
decoded = {"tiny network": tiny_decoder(barcodes), "LearnedDecoder": learned.predict(composites)}
r = pd.DataFrame({name: protein_correlations(held_out, x) for name, x in decoded.items()})
r.insert(0, "lasso", lasso_r.mean(axis=1))
r.mean().to_frame("mean r").T.round(2)

# %% tags=["hide-input", "drift"]
colours = {"lasso": plots.PAPER, "tiny network": plots.SKY, "LearnedDecoder": plots.OURS}
points = pd.concat([lasso_r.set_axis(5 * ["lasso"], axis=1), r[list(decoded)]], axis=1)
long = pd.concat([column for _, column in points.items()], keys=points.columns)
long = long.rename_axis(["Decoder", "Protein"]).reset_index(name="Pearson's r")
before, _, after = r.mean()
figure, ax = plots.subplots(f"Same barcodes, new decoder: mean r {before:.2f} becomes {after:.2f}")
sns.stripplot(
    long, x="Protein", y="Pearson's r", hue="Decoder", palette=colours, dodge=True, jitter=0, ax=ax
)
ax.set(xlabel="")
plots.footnote(f"{basis}; a point for each of the lasso's five dictionaries")
chapter.show(lasso_r.add_prefix("lasso, seed ").join(r[list(decoded)]))

# %% [markdown]
# Read the low points with care. Where the held-out tissues lack a protein's positive cells, its r
# only compares backgrounds, and is low for any decoder.
#
# The protein with the lasso's largest misses shows how the two differ. The lasso spends its error
# budget on smaller weights, so bright cells tend to fall short. Where the channels are ambiguous it
# commits to one explanation, while the network hedges between them. We draw the dictionary with
# the middle score.

# %%
typical = lasso_r.mean().sort_values().index[2]
hardest = (((by_lasso[typical] - held_out) ** 2).mean() / training.var()).idxmax()
spread = held_out.std() / training.std()
print(f"{spread.idxmin()} has {spread.min():.2f} times its training spread in the held-out cells")

# %% tags=["hide-input", "drift"]
shown = {"lasso": by_lasso[typical], "LearnedDecoder": decoded["LearnedDecoder"]}
title = f"{hardest}, where the lasso's misses are largest"
figure, axes = plots.subplots(title, 1, 2, sharex=True, sharey=True)
for ax, (name, x) in zip(axes, shown.items(), strict=True):
    ax.scatter(np.arcsinh(held_out[hardest]), np.arcsinh(x[hardest]), 5, colours[name], alpha=0.5)
    ax.axline((0, 0), slope=1, color=plots.GREY, linewidth=0.8)
    ax.set(xlabel="Truth (arcsinh)", ylabel="Decoded (arcsinh)")
    ax.set_title(f"{name}: r = {held_out[hardest].corr(x[hardest]):.2f}")
plots.footnote(basis)
plt.show()

# %% [markdown]
# ## Is compression worth it?
#
# If a trained model can fill in so much, why barcode at all? We could give each channel to one
# ordinary antibody and *predict* the other markers. To be fair to that plan, we choose the markers
# one at a time, always taking the one that explains most of what is still unexplained.

# %%
left, measured = training.corr(), []
for _ in range(n_channels):
    best = ((left**2).sum() / (np.diag(left) + 1e-9)).drop(measured).idxmax()
    left -= np.outer(left[best], left[best]) / (left.at[best, best] + 1e-9)
    measured.append(best)
print("Measured directly:", ", ".join(measured))

# %% [markdown]
# A forest of regression trees predicts the rest.

# %%
forest = ExtraTreesRegressor(n_trees, min_samples_leaf=5, n_jobs=-1, random_state=seed)
forest.fit(training[measured], training / training.std())
guessed = pd.DataFrame(forest.predict(held_out[measured]), held_out.index, held_out.columns)
r["direct, rest predicted"] = protein_correlations(held_out, guessed.assign(**held_out[measured]))
unmeasured = r.drop(measured).mean()

# %% tags=["hide-input", "drift"]
ways = r[["direct, rest predicted", "lasso", "LearnedDecoder"]]
title = (
    f"Markers without a channel of their own reach a mean r of {unmeasured.iloc[-1]:.2f} when "
    f"predicted, and {unmeasured['LearnedDecoder']:.2f} when barcoded"
)
figure, ax = plots.subplots(title, height=2.8)
long = ways.drop(measured).melt(var_name="Way", value_name="r")
palette = colours | {"direct, rest predicted": plots.GREY}
sns.swarmplot(long, x="r", y="Way", hue="Way", palette=palette, warn_thresh=1, ax=ax)
ax.set(xlabel=f"Pearson's r of each of these {cells.n_vars - n_channels} markers", ylabel="")
plots.footnote(basis)
chapter.show(ways.drop(measured))

# %% [markdown]
# The directly measured markers are perfect by construction. But a predicted marker can only echo
# them, while a barcoded one leaves its own signal in the data.
#
# ## Simulated annealing
#
# The paper keeps the best of 8,000 random matrices, out of some $10^{23}$. Each draw starts afresh
# and learns nothing from the last. A search can build on what it has found. It needs a cost, for
# which we take the lasso's error, one minus its mean r, on a sample of the training cells.

# %%
n_trials = n_trials or sensing.default_trials(n_channels, cells.n_vars) // 5
U = lassos[typical].dictionary[training.columns].to_numpy()
few = X[rng.permutation(len(X))[: 16_000 // cells.n_vars]]


def cost(A):
    y = few @ A.T
    return 1 - pearson(few, sensing.sparse_code(y, U @ A.T, 0.002 * (y**2).sum(axis=1)) @ U).mean()


# %% [markdown]
# It also needs a move. We list every barcode of one or two channels, and give the first in the
# list to the first protein, the second to the second, and so on. A move exchanges two places in
# that list: two proteins trade barcodes, or one takes a barcode that was spare.

# %%
pairs = np.array(list(combinations_with_replacement(range(n_channels), 2)))
every_barcode = np.eye(n_channels)[pairs].mean(axis=1)


def move(order):
    i, j = rng.integers(cells.n_vars), rng.integers(len(order))
    moved = order.copy()
    moved[[i, j]] = order[[j, i]]
    return moved


# %% [markdown]
# Keeping only the moves that lower the cost would end in the first dip that it meets.
# [Simulated annealing](../book/glossary.md#simulated-annealing) also keeps a move that raises the
# logarithm of the cost by $\Delta$, with probability $e^{-\Delta / T}$. The temperature $T$ starts
# high enough to wander, and falls until almost only improvements pass.


# %%
def anneal(n_moves, hottest=0.05, coldest=0.002):
    order, costs = rng.permutation(len(every_barcode)), [np.inf]
    for temperature in np.geomspace(hottest, coldest, n_moves):
        trial = move(order)
        A = every_barcode[trial[: cells.n_vars]].T
        new = cost(A) if A.any(axis=1).all() else np.inf  # no channel may stay empty
        if new <= costs[-1] * np.exp(-temperature * np.log(rng.random())):
            order = trial
            costs.append(new)
        else:
            costs.append(costs[-1])
    return every_barcode[order[: cells.n_vars]].T, costs[1:]


# %% [markdown]
# Random draws get the same cost and the same number of trials.

# %%
n_moves = max(n_trials // 8, 50)
annealed, path = anneal(n_moves)
draws = sensing.draw_candidates(training.columns, n_channels, n_moves, random_state=seed)
drawn = np.array([cost(A) for A in draws.matrices])
searches = pd.DataFrame({"best draw so far": np.minimum.accumulate(drawn), "annealing": path})

# %% tags=["hide-input", "drift"]
by_draws, by_annealing = searches.iloc[-1]
title = f"Annealing ends at a cost of {by_annealing:.3f}, and random draws at {by_draws:.3f}"
figure, ax = plots.subplots(title)
ax.plot(drawn, ".", color=plots.LIGHT_GREY, markersize=3, label="each random draw")
sns.lineplot(searches, palette=[plots.PAPER, plots.OURS], dashes=False, ax=ax)
ax.set(xlabel="Trial", ylabel="Cost (1 − mean r)", yscale="log")
sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
plots.footnote(f"Composites simulated from {len(few):,} training cells")
plt.show()

# %% [markdown]
# ## Designing the barcodes
#
# That cost was measured on the very cells that the search saw, and with the lasso. We want barcodes
# that suit a network in a new tissue, but training one for each trial would take days. So
# `design_barcodes` anneals on a [surrogate model](../book/glossary.md#surrogate-model). It
# describes the cells as a mixture of 32 Gaussians with second moments $S_k$, for which the
# posterior mean has a formula:
#
# $$\hat{x}(y) = \sum_k P(k \mid y)\; S_k A^\top \left(A S_k A^\top\right)^{-1} y.$$
#
# The cells are augmented strongly first. Barcodes that are tuned to the training tissues alone lean
# on combinations of proteins being absent, and fail in a tissue that has them. We set our search
# beside the package's by training the tiny network for each result, and scoring on held-out cells.

# %% tags=["drift"]
designed = sensing.design_barcodes(training, n_channels, n_trials=n_trials, random_state=seed)
found = {
    "best random draw": draws[drawn.argmin()],
    "our annealing": pd.DataFrame(annealed, columns=training.columns),
    "design_barcodes": designed,
}
carried = {name: protein_correlations(held_out, tiny_decoder(A)) for name, A in found.items()}
pd.DataFrame(carried).mean().to_frame("held-out mean r").T.round(2)

# %% [markdown]
# Compare these with the costs above. A low cost on the cells that a search saw need not carry over
# to another decoder in other tissues: a search can overfit, as a network can. The tiny network and
# one split are too rough to rank close rivals, so the next section tests the designed barcodes with
# the full decoder.

# %% tags=["hide-input"]
both = {"Selected from random draws": barcodes, "Designed": designed[barcodes.columns]}
title = "Both panels can be made: one or two isotopes per antibody"
plots.heatmap(both, title, label="Share of the antibody", columns=1, height=2.6 + 0.32 * n_channels)
plt.show()

# %% [markdown]
# ## Seven simulated slides
#
# A gain on perfect composites could vanish on a real slide. So `costain` stains the held-out cells
# on a [simulated slide](../book/glossary.md#simulated-slide), in seven ways:
#
# 1. **clean**: $y = Ax$ exactly, as in the paper's simulations.
# 2. **shot noise**: ions are counted over 60 pixels per cell, with Poisson noise. Every real slide
#    has it, and so do the five below.
# 3. **conjugate error**: each antibody-isotope pair is about 20% off, as after labelling and
#    pipetting. The true $A$ is then not the one that the decoder knows.
# 4. **titration shift**: each antibody is off by a factor of about 1.6, as a new lot might be. This
#    changes $x$ itself.
# 5. **dim slide**: a quarter of the signal, and so twice the relative noise.
# 6. **bright slide**: four times the signal.
# 7. **another lab**: conjugate error, a titration shift, twice the signal and background, at once.
#
# Each slide is stained three times, with new random faults. No decoder is told which it reads.

# %%
ours = LearnedDecoder(designed, n_steps, random_state=seed).fit(training)
decoders = {("lasso", s): lasso for s, lasso in lassos.items()}
decoders |= {("LearnedDecoder", seed): learned, ("with designed barcodes", seed): ours}
errors = pd.DataFrame(
    [name, s, slide, 1 - sensing.mean_r_on_slide(decoder, held_out, decoder.barcodes, slide)]
    for (name, s), decoder in decoders.items()
    for slide in sensing.SLIDES
).set_axis(["Decoder", "Seed", "Slide", "Error"], axis=1)

# %% tags=["hide-input", "drift"]
by_slide = errors.pivot_table("Error", "Slide", "Decoder", sort=False)
_, same, new = by_slide.sum() / by_slide["lasso"].sum()
title = (
    f"Over seven slides, the network leaves {same:.2f} of the lasso's error, and {new:.2f} with "
    "designed barcodes"
)
figure, ax = plots.subplots(title, height=4.2)
palette = colours | {"with designed barcodes": plots.GREEN}
whiskers = {"errorbar": ("pi", 100), "err_kws": {"linewidth": 1}}
sns.barplot(errors, x="Error", y="Slide", hue="Decoder", palette=palette, **whiskers, ax=ax)
ax.set(xlabel="Error (1 − mean r)", ylabel="")
sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
plots.footnote(f"{basis}; lines span the lasso's five dictionaries")
chapter.show(by_slide)

# %% [markdown]
# These faults are of the same kinds as those that the network trains on, which flatters it.
# Exercise 3 tries one that it has never met.
#
# ## How many channels?
#
# Accuracy can be spent on fewer channels, which frees isotopes for other markers. With one or two
# isotopes per antibody, $m$ channels offer $m(m+1)/2$ barcodes, and that sets a floor.

# %%
counts = [
    n_channels - n
    for n in fewer_channels
    if n_channels - n >= sensing.fewest_channels(cells.n_vars)
]
by_channels = {n_channels: ours}
for count in counts:
    panel = sensing.design_barcodes(training, count, n_trials=n_trials, random_state=seed)
    by_channels[count] = LearnedDecoder(panel, n_steps, random_state=seed).fit(training)

# %% [markdown]
# We score each panel on two of the slides, beside the baseline.

# %% tags=["drift"]
slides = ["clean", "conjugate error"]
by_count = {f"lasso, {n_channels} channels": 1 - by_slide.loc[slides, "lasso"]}
for count, decoder in sorted(by_channels.items()):
    scores = [
        sensing.mean_r_on_slide(decoder, held_out, decoder.barcodes, slide) for slide in slides
    ]
    by_count[f"designed, {count} channels"] = pd.Series(scores, slides)
by_count = pd.DataFrame(by_count).T.rename_axis(columns="Mean r")
by_count.round(2)

# %% [markdown]
# For your own panel, `accuracy_by_channels` makes this comparison in one call. One held-out split
# is a small sample of tissues, so expect another `seed` to move these figures by a few hundredths.
#
# ## How sure is each value?
#
# The package's network also learns how far below and above its estimate the truth tends to lie.
# By [conformal prediction](../book/glossary.md#conformal-prediction), those widths are stretched
# until they hold 90% of the cells that training left out, on slides with conjugate error. Does that
# [coverage](../book/glossary.md#coverage) hold in new tissue?


# %%
def covered(slide, coverage=0.9):
    runs = [sensing.costain(held_out, barcodes, slide, random_state=seed + run) for run in range(3)]
    bounds = [(x, *learned.predict_interval(y, coverage)) for x, y in runs]
    return pd.concat((low <= x) & (x <= high) for x, low, high in bounds).mean()


inside = pd.DataFrame({slide: covered(slide) for slide in sensing.SLIDES})

# %% tags=["hide-input", "drift"]
share = inside["conjugate error"].mean()
figure, ax = plots.subplots(f"With conjugate error, 90% intervals hold {share:.2f} of the values")
sns.stripplot(inside, orient="h", color=plots.OURS, alpha=0.6, jitter=0, ax=ax)
ax.axvline(0.9, color=plots.GREY, linestyle="--")
ax.set(xlabel="Share of a protein's true values inside its intervals")
plots.footnote(f"{basis}; a point for each protein")
chapter.show(inside)

# %% [markdown]
# Coverage is an average over cells and staining runs. On a better slide the intervals are too
# cautious, on a worse one too bold, and one badly made conjugate shifts all cells of its protein
# together. Intervals cannot reveal a swapped channel either: `cisi decode` checks each image for
# that.
#
# ## Beside the paper

# %% tags=["drift"]
chapter.compare("07_better_decoders", globals(), cells)

# %% [markdown]
# ## Takeaways
#
# - The best decoder averages over all cells that fit the channels, and simulation can teach it.
# - A baseline with chance in it is a range. Compare with all of it.
# - A marker that is barcoded is measured; one that is predicted is only guessed.
# - Barcodes are fixed once the antibodies are made, so design them on varied tissues, stained at
#   the concentrations that you will use. Keep a marker uncompressed if its exact level matters.
# - A learned decoder knows only cells like its training cells. Co-stain one slide before a study.
#
# ## Exercises
#
# **Exercise 1 (derive).** Two independent proteins share a channel, $y = x_1 + x_2$. They follow
# gamma distributions of the same scale, with whole-number shapes $a$ and $b$. Show that the
# posterior mean of $x_1$ is a fixed share of $y$, as our network assumes, and find that share.
#
# <details><summary>Hint</summary>
#
# A gamma variable of shape $a$ is a sum of $a$ independent exponential ones. Given only the total
# of $a + b$ such terms, none can be expected to be larger than another.
#
# </details>


# %% tags=["exercise"]
def share_of_first(a, b):
    return ...


# %% tags=["solution"]
def share_of_first(a, b):
    # By symmetry each term has the posterior mean y / (a + b), and x1 holds a of them.
    return a / (a + b)


# %% tags=["check"]
x1, x2, x3 = (rng.gamma(shape, size=200_000) for shape in (1, 2, 5))
slopes = [np.polyfit(first + second, first, 1)[0] for first, second in [(x1, x2), (x3, x2)]]
chapter.check([share_of_first(1, 2), share_of_first(5, 2)], slopes, tolerance=0.03)

# %% [markdown]
# **Exercise 2 (implement).** With a single Gaussian, the surrogate model is a linear decoder. Write
# it: given cells `x` (cells by proteins) and barcodes `A`, return the matrix $M$, channels by
# proteins, for which `y @ M` is the decoded table. The check compares it with least squares.
#
# <details><summary>Hint</summary>
#
# The second moments are `S = x.T @ x / len(x)`. Cells are rows, so transpose the formula, and let
# `np.linalg.solve` stand for the inverse.
#
# </details>


# %% tags=["exercise"]
def linear_decoder(x, A):
    return ...


# %% tags=["solution"]
def linear_decoder(x, A):
    S = x.T @ x / len(x)
    return np.linalg.solve(A @ S @ A.T, A @ S)


# %% tags=["check"]
toy_cells, toy_barcodes = rng.exponential(size=(500, 6)), rng.random((3, 6))
least_squares = np.linalg.lstsq(toy_cells @ toy_barcodes.T, toy_cells)[0]
chapter.check(linear_decoder(toy_cells, toy_barcodes), least_squares)

# %% [markdown]
# **Exercise 3 (explore).** Detectors saturate, and the network has never seen that. Let bright
# values lose signal as $y / (1 + y / y_0)$, with $y_0$ at 30 times the mean. This bends the ratios
# between a protein's channels, on which both decoders rely. Is the network still ahead?

# %% tags=["solution", "drift"]
saturated = composites / (1 + composites / (30 * composites.mean(axis=None)))
bent = {
    key: protein_correlations(held_out, decoder.predict(saturated)).mean()
    for key, decoder in decoders.items()
    if decoder is not ours
}
bent = pd.Series(bent).groupby(level=0).mean()
pd.DataFrame({"linear detector": r[bent.index].mean(), "saturating detector": bent}).round(2)

# %% [markdown]
# **Exercise 4 (explore).** Are the intervals honest at other levels? Each is calibrated by itself,
# so none depends on the errors being bell-shaped. Check 50, 80 and 95%.

# %% tags=["solution", "drift"]
levels = {level: covered("conjugate error", level).mean() for level in (0.5, 0.8, 0.95)}
pd.Series(levels).rename_axis("asked for").to_frame("covered").round(2)

# %% [markdown]
# ## References
#
# - *Compressed sensing expands the multiplexity of imaging mass cytometry* (the CISI-IMC paper).
#   Data and code: [BodenmillerGroup/CISI-IMC](https://github.com/BodenmillerGroup/CISI-IMC)
