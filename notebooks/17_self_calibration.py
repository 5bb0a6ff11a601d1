# ---
# jupyter:
#   cisi:
#     quick: {max_cells: 1200, n_steps: 25, n_runs: 2, n_candidates: 4}
# ---

# %% [markdown]
# # A slide that calibrates itself

# %% tags=["parameters"]
data = "cisi-imc"  # a name from the catalog, or the path of your own cell table
conjugate_error = 0.3  # log-normal SD of each conjugate's strength
n_runs = 5  # simulated staining runs
n_steps = 600  # training steps of the learned decoder
n_candidates = 30  # random barcodes to choose from, unless the published ones suit the cells
max_cells = 10_000  # larger tables are subsampled
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from anndata import AnnData
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture

from cisi_helpers import datasets, plots, sensing
from cisi_helpers.book import chapter

cells = chapter.load_proteins(data, "Composites and their faults are simulated from them")

# %% [markdown]
# **Time:** about 40 minutes. **You will learn to**
#
# - see a conjugate's strength in the composites alone;
# - write down the likelihood of a slide, and climb it;
# - name a dead conjugate and decode around it;
# - say what no slide can tell about itself.
#
# ## The plan and the slide
#
# A decoder expects the planned [barcodes](../book/glossary.md#barcode) $A$. But every conjugate is
# made and pipetted by itself, so a slide really measures $y = Mx$, with each entry of $M$ somewhat
# off. That is [conjugate error](../book/glossary.md#conjugate-error). A
# [co-stain](../book/glossary.md#co-stain) reveals $M$ by regression, at the price of a second set
# of antibodies. Can we find $M$ without ever seeing $x$?
#
# We scale each marker like a titrated IMC stain. Some subjects train a decoder, and the others
# make up the slide.

# %%
cells = sensing.subsample(cells, max_cells, seed).copy()
cells.X = sensing.as_ion_counts(cells.to_df()).to_numpy()
split = sensing.split_cells(cells, 0.4, random_state=seed)
barcodes, dictionary = datasets.barcodes_and_dictionary(split.training, n_candidates, seed)
training, truth = (part.to_df()[barcodes.columns] for part in (split.training, split.held_out))
basis = f"Composites simulated from {len(truth):,} cells of held-out {split.by}"
print(f"{len(training):,} training cells, and {len(truth):,} on the slide")

# %% [markdown]
# A [panel](../book/glossary.md#panel) holds the barcodes, the decoder and the training cells.
# `cisi design` makes a complete one; ours skips the estimate of its accuracy.


# %%
def make_panel(training):
    decoder = sensing.LearnedDecoder(barcodes, n_steps, random_state=seed).fit(training)
    return sensing.Panel(barcodes, decoder, dictionary, training, accuracy=pd.DataFrame())


def stain(mixing):
    return sensing.costain(truth, mixing, "shot noise", rng)[1]


rng, panel = np.random.default_rng(seed), make_panel(training)

# %% [markdown]
# ## Cells draw the barcodes
#
# Take an antibody with two conjugates. For a clear picture, we choose the one whose bright cells
# hold least else in those two channels, and prefer channels with no single-isotope antibody.

# %%
isotopes = (barcodes > 0).sum()
paired, alone = isotopes.index[isotopes == 2], barcodes.loc[:, isotopes == 1].any(axis=1)
chapter.require(len(paired), "an antibody with two isotopes")
paired = [name for name in paired if not barcodes.loc[alone, name].any()] or paired
ideal, purity = sensing.compress(truth, barcodes), {}
for name in paired:
    bright = truth[name].rank(method="first", pct=True) > 0.95
    purity[name] = truth.loc[bright, name].sum() / ideal.loc[bright, barcodes[name] > 0].sum().max()
protein = pd.Series(purity).idxmax()
first, second = barcodes.index[barcodes[protein] > 0]

# %% [markdown]
# This is the mixing of a slide on which the two conjugates have a given ratio. We begin with a
# second conjugate that is half as strong as planned.


# %%
def with_ratio(ratio):
    mixing = barcodes.copy()
    mixing.loc[second, protein] *= ratio
    return mixing


# %% [markdown]
# A cell that holds little but this protein lies on a ray, whose slope is the ratio of the two
# conjugates. The colours below use the truth, but the ray is there without them.

# %%
uneven = stain(with_ratio(0.5))
positive = truth[protein] > truth[protein].quantile(0.95)

# %% tags=["hide-input"]
_, ax = plots.subplots(f"Cells rich in {protein} lie below the planned ray")
for chosen, colour, name in [(~positive, plots.GREY, "Other"), (positive, plots.OURS, "Top 5%")]:
    ax.scatter(*uneven.loc[chosen, [first, second]].T.values, s=5, c=colour, lw=0, label=name)
ax.axline((0, 0), slope=1, color=plots.PAPER, linewidth=1, label="Planned ratio, 1")
ax.axline((0, 0), slope=0.5, color=plots.OURS, linewidth=1, label="Real ratio, 0.5")
reach = 1.2 * uneven.loc[positive, first].max()
ax.set(xlabel=f"{first} (counts)", ylabel=f"{second} (counts)", xlim=(0, reach), ylim=(0, reach))
ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
plots.footnote(basis)
plt.show()

# %% [markdown]
# ## The likelihood of a slide
#
# Few cells hold one protein only, so we need a model of which proteins occur together. A
# [mixture model](../book/glossary.md#mixture-model) says that a cell belongs to component $k$ with
# probability $w_k$, and then has proteins $x \sim N(\mu_k, S_k)$.

# %%
mixture = GaussianMixture(24, reg_covar=0.01, random_state=seed).fit(training)

# %% [markdown]
# A linear map keeps a Gaussian Gaussian, so the channels follow a mixture as well:
#
# $$p(y \mid M) = \sum_k w_k\, N\!\left(y;\ M\mu_k,\ M S_k M^\top + D_k\right).$$
#
# The diagonal $D_k$ is the counting noise: the channel's mean, over the 60 pixels of a cell. The
# unknown $x$ has been integrated out. What is left is the
# [likelihood](../book/glossary.md#likelihood) of a mixing $M$, given the composites alone.


# %%
def log_likelihood(mixing, composites):
    m, each = mixing.to_numpy(), []
    for w, mean, cov in zip(mixture.weights_, mixture.means_, mixture.covariances_, strict=True):
        channels = multivariate_normal(m @ mean, m @ cov @ m.T + np.diag(m @ mean) / 60)
        each.append(np.log(w) + channels.logpdf(composites))
    return logsumexp(each, axis=0).sum()


# %% [markdown]
# We try a range of ratios, on the cells that are brightest in the first channel. Dim cells would
# mostly tell us how the tissues' backgrounds differ. The package fits all conjugates at once, by
# gradient ascent, and we ask it too. That step is called
# [adaptation](../book/glossary.md#adaptation).

# %%
ratios = np.geomspace(0.2, 2, 25)
telling = uneven.nlargest(len(uneven) // 20, first)
profile = pd.Series([log_likelihood(with_ratio(ratio), telling) for ratio in ratios], ratios)
found = panel.adapt(AnnData(uneven), raw=True).mixing[protein]
by_hand, by_package = profile.idxmax(), found[second] / found[first]

# %% tags=["hide-input", "drift"]
title = f"The likelihood peaks at a ratio of {by_hand:.2f}, and the package finds {by_package:.2f}"
_, ax = plots.subplots(title, height=2.9)
ax.plot((profile - profile.max()) / len(telling), color=plots.OURS)
ax.axvline(0.5, color=plots.GREY, linestyle="--", label="The real ratio")
ax.set(xscale="log", xlabel=f"Ratio of the conjugates of {protein}")
ax.set(ylabel="Log-likelihood per cell,\nbelow its peak")
ax.legend()
plots.footnote(basis)
plt.show()

# %% [markdown]
# ## Every conjugate at once
#
# A new tissue is never the training tissue, so the package's model has more give than ours. Its
# components have heavy tails. It refits their weights, along with each antibody's level, the
# background and the noise. Priors keep all of these near the plan unless the cells insist.
#
# The fitted mixture is also a decoder, through its
# [posterior mean](../book/glossary.md#posterior-mean). The adapted panel averages that with the
# network's answer. We now draw an error for every conjugate, in several staining runs.


# %%
def mean_r(panel, slide):
    return sensing.protein_correlations(truth, panel.decode(slide).to_df()).mean()


strengths, scores = [], []
for _ in range(n_runs):
    errors = pd.DataFrame(rng.lognormal(0, conjugate_error, barcodes.shape), *barcodes.axes)
    slide = AnnData(stain(barcodes * errors))
    adapted = panel.adapt(slide, raw=True)
    real = errors[barcodes > 0] / errors[barcodes > 0].max()
    table = adapted.conjugates.set_index(["channel", "protein"])
    strengths.append(table.assign(real=real.stack()).dropna())
    scores.append({"As planned": mean_r(panel, slide), "Adapted": mean_r(adapted, slide)})
strengths, scores = pd.concat(strengths), pd.DataFrame(scores)

# %% tags=["hide-input", "drift"]
before, after = scores.mean()
_, (left, right) = plots.subplots(f"Adapting moves mean r from {before:.2f} to {after:.2f}", 1, 2)
left.scatter(strengths["real"], strengths["strength"], s=10, color=plots.OURS)
left.axline((1, 1), slope=1, color=plots.GREY, linewidth=0.8)
left.set(xlabel="Real strength, against the antibody's stronger", ylabel="Fitted strength")
right.plot(scores.T, marker="o", color=plots.OURS, linewidth=1)
right.set(ylabel="Mean r of each staining run", xlim=(-0.3, 1.3))
plots.footnote(basis)
chapter.show(scores)

# %% [markdown]
# Strengths are given against the antibody's stronger conjugate, because only that ratio can be
# known. If both conjugates double, the slide looks exactly like a tissue with twice the protein.
# So adaptation does not report titration, and leaves the unit of the result alone.
#
# ## A dead conjugate
#
# Now the second conjugate fails altogether. The planned decoder sees a signal in one channel with
# nothing in its partner, and gives it to another protein.

# %%
slide = AnnData(stain(with_ratio(0)))
adapted = panel.adapt(slide, raw=True)
own = adapted.conjugates[adapted.conjugates["protein"] == protein]
own[["protein", "channel", "verdict"]]

# %% [markdown]
# The adapted panel reads the protein from the conjugate that is left. We compare the cells that
# are truly brightest in it.

# %%
panels = {"As planned": panel, "Adapted": adapted}
decoded = pd.DataFrame({name: p.decode(slide).to_df()[protein] for name, p in panels.items()})
recovered = decoded[positive].mean() / truth.loc[positive, protein].mean()

# %% tags=["hide-input", "drift"]
title = "With a dead conjugate, bright cells decode to {:.0%} of the truth, and adapted to {:.0%}"
_, axes = plots.grid(title.format(*recovered), list(decoded), columns=2)
for ax, (name, values) in zip(axes, decoded.items(), strict=True):
    colour = plots.OURS if name == "Adapted" else plots.PAPER
    ax.scatter(truth[protein], values, s=5, color=colour, linewidths=0)
    ax.axline((0, 0), slope=1, color=plots.GREY, linewidth=0.8)
    ax.set(xlabel=f"True {protein} (counts)", ylabel="Decoded (counts)")
    ax.set(ylim=(0, 1.1 * truth[protein].max()))
plots.footnote(basis)
plt.show()

# %% [markdown]
# This works because the antibody had two isotopes. When its only conjugate dies, the slide is that
# of a tissue without the protein, and the verdict is "unknown". So it is when the slide has no
# cells that are bright in the protein. And a half-dead antibody can pass for a single-isotope one
# in its remaining channel: in the published barcodes, CD20 can look like CD7.
#
# ## A population that training lacked
#
# A decoder answers with the cells that it knows. We choose the marker whose positive cells stand
# out most, and remove the fifth of the training cells that have most of it.

# %%
contrast = truth.quantile(0.97) / (training.quantile(0.8) + 0.05)
marker = contrast.idxmax()
limit = training[marker].quantile(0.8)
naive = make_panel(training[training[marker] <= limit])

# %% [markdown]
# The slide is sound, and still has those cells.
#
# The package's mixture keeps spare components, each with one protein turned bright. If the
# slide needs one, its weight grows and it decodes those cells. A cell that a spare component
# explains best, or none at all, is marked [unfamiliar](../book/glossary.md#unfamiliar-cell).

# %%
slide = AnnData(stain(barcodes))
result = naive.adapt(slide, raw=True).decode(slide, coverage=0.9)
levels = {"As planned": naive.decode(slide).to_df(), "Adapted": result.to_df()}
unseen = truth[marker] > truth[marker].quantile(0.95)
shares = pd.DataFrame({name: x[marker] / truth[marker] for name, x in levels.items()})[unseen]
marked, known = result.obs["unfamiliar"], truth[marker] <= limit
rescued = ((shares["Adapted"] > 0.5) | marked[unseen]).mean()

# %% tags=["hide-input", "drift"]
title = f"Adapted, {rescued:.0%} of the unseen cells are decoded to half their level or marked"
_, ax = plots.subplots(title, height=2.9)
colours = {"As planned": plots.PAPER, "Adapted": plots.OURS}
sns.histplot(shares.clip(upper=1.5), bins=30, binrange=(0, 1.5), palette=colours, ax=ax)
ax.set(xlabel=f"Decoded {marker} as a share of the truth", ylabel="Cells")
plots.footnote(basis)
plt.show()
print(f"Marked: {marked[unseen].mean():.0%} of these, {marked[known].mean():.0%} of known kinds")

# %% [markdown]
# Marked cells get wide intervals, and `cisi annotate` leaves them unlabelled. A population that
# gives nearly the same channels as a known one is neither decoded nor marked: no method can see
# what the barcodes do not record.
#
# ## What we found
#
# Neither paper adapts to a slide, so these claims are our own. All the faults were simulated.

# %% tags=["drift"]
chapter.compare("17_self_calibration", globals(), cells)

# %% [markdown]
# ## Takeaways
#
# - With a model of the cells, the composites alone give the likelihood of a mixing.
# - The ratio of an antibody's conjugates can be found. Its overall strength cannot.
# - Give every antibody two isotopes, so that one can vouch for the other.
# - `cisi decode` does all this for each staining run. A co-stain is still the only check of the
#   decoded values themselves.
#
# ## Exercises
#
# **Exercise 1 (derive).** Within one component, $x \sim N(\mu, S)$ and $y = Mx + e$, with
# independent noise $e \sim N(0, D)$. Derive the matrix $G$ in the posterior mean
# $E[x \mid y] = \mu + G\,(y - M\mu)$.
#
# <details><summary>Hint</summary>
#
# The error $x - E[x \mid y]$ is uncorrelated with $y$. Work out the covariance of $x$ with $y$,
# and that of $y$ with itself.
#
# </details>


# %% tags=["exercise"]
def gain(m, s, d):
    return ...


# %% tags=["solution"]
def gain(m, s, d):
    return s @ m.T @ np.linalg.inv(m @ s @ m.T + d)


# %% tags=["check"]
m, s = np.array([[1.0, 0.5, 0], [0, 0.5, 1]]), np.eye(3) + 0.5
x = rng.multivariate_normal(np.zeros(3), s, 1_000_000)
y = x @ m.T + rng.normal(0, 2, (len(x), 2))
chapter.check(gain(m, s, 4 * np.eye(2)), np.linalg.lstsq(y, x)[0].T, tolerance=0.05)

# %% [markdown]
# **Exercise 2 (implement).** Refit a mixture's weights to a slide. Given each cell's density under
# each component (cells x components), return the weights that make the cells most likely.
#
# <details><summary>Hint</summary>
#
# Use expectation-maximisation. Multiply the densities by the weights and scale each row to a sum
# of 1. The column means are the new weights. Repeat some fifty times.
#
# </details>


# %% tags=["exercise"]
def refit_weights(densities):
    return ...


# %% tags=["solution"]
def refit_weights(densities):
    weights = np.ones(densities.shape[1])
    for _ in range(50):
        shares = densities * weights
        weights = (shares / shares.sum(axis=1, keepdims=True)).mean(axis=0)
    return weights


# %% tags=["check"]
centres, real_weights = np.array([0, 2, 4]), [0.5, 0.2, 0.3]
points = rng.choice(centres, (100_000, 1), p=real_weights) + rng.normal(size=(100_000, 1))
chapter.check(refit_weights(np.exp(-((points - centres) ** 2) / 2)), real_weights, tolerance=0.08)

# %% [markdown]
# **Exercise 3 (explore).** How many cells does it take? Adapt to ever fewer cells of the slide with
# the uneven conjugate, and watch the fitted ratio go back from 0.5 to the planned 1.

# %% tags=["solution", "drift"]
for n_cells in (len(uneven), 300, 60, 30):
    few = AnnData(uneven.sample(min(n_cells, len(uneven)), random_state=seed))
    found = panel.adapt(few, raw=True).mixing[protein]
    print(f"{few.n_obs:,} cells: {found[second] / found[first]:.1f}")

# %% [markdown]
# ## References
#
# - *Compressed sensing expands the multiplexity of imaging mass cytometry* (the CISI-IMC paper).
#   Data and code: [BodenmillerGroup/CISI-IMC](https://github.com/BodenmillerGroup/CISI-IMC)
