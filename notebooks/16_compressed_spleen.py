# ---
# jupyter:
#   cisi:
#     quick: {max_cells: 4000, n_trials: 160, n_steps: 50, n_trees: 10}
# ---

# %% [markdown]
# # A compressed spleen

# %% tags=["parameters"]
data = "two-spleens"  # a name from the catalog, or the path of your own cell table
n_channels = None  # None: half as many as there are markers
slide = "conjugate error"  # the simulated staining run, a name from SLIDES
max_cells = 80_000  # of the decoded image; a larger one is cropped around its middle
n_trials = None  # barcode matrices to try: 2,400, or fewer for a large panel
n_steps = 1000
n_trees = 40
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from anndata import AnnData

from cisi_helpers import plots, sensing, spatial
from cisi_helpers.book import chapter
from cisi_helpers.phenotyping import CellTypeForest, TypeAgreement

cells = chapter.load_proteins(data)
chapter.require(cells.n_vars <= 200, "at most 200 markers")
chapter.require("spatial" in cells.obsm, "cell positions")
chapter.require("cell_type" in cells.obs, "cell types")

# %% [markdown]
# **Time:** about 40 minutes. **You will learn to**
# - design a compressed panel on one sample and decode another;
# - follow decoding errors into cell types, and from there into contact statistics;
# - judge before an experiment which of your findings would survive compression.
#
# The two papers of this book never met. One packs proteins into fewer channels, and the other maps
# which cells touch. Here we ask what the second study would have found with half of its channels.
# The cells are measured, but nobody has stained them with barcoded antibodies: the
# [composites](../book/glossary.md#composite) are simulated, so read the results as the best that
# such an experiment could do.
#
# ## Learn on one image, decode another
#
# A lab designs its panel on the tissue that it has, and uses it on the tissue that it wants to
# understand. In the embedded data, that means learning on a healthy spleen and decoding a lupus
# spleen. We keep the last large image back, and learn from the others.

# %%
cells = cells[np.isfinite(cells.X).all(axis=1) & cells.obs["cell_type"].notna()].copy()
image = cells.obs.get("image", pd.Series("one image", cells.obs_names)).astype(str)
sizes = image.value_counts().sort_index()
chapter.require(sizes.max() >= 200, "an image with at least 200 typed cells")
target = sizes.index[sizes >= sizes.max() / 2][-1]
x = cells.obsm["spatial"][:, 0]
kept_back = (image == target).to_numpy() if len(sizes) > 1 else x > np.median(x)

# %% [markdown]
# Fluorescence has its own units, and [compensation](../book/glossary.md#compensation) leaves
# negative values. To imitate a titrated mass cytometry slide we set those to zero and give every
# marker the same root mean square.

# %%
cells.X = sensing.as_ion_counts(cells.to_df()).to_numpy()
known, new = sensing.subsample(cells[~kept_back].copy(), 30_000, seed), cells[kept_back]
from_middle = np.abs(new.obsm["spatial"] - np.median(new.obsm["spatial"], axis=0)).max(axis=1)
new = new[np.sort(np.argsort(from_middle, kind="stable")[:max_cells])].copy()
where = target if len(sizes) > 1 else "the other half of the only image"
print(f"We learn from {known.n_obs:,} cells, and decode {new.n_obs:,} cells from {where}.")

# %% [markdown]
# ## Design, stain, decode
#
# A cell with proteins $x$ gives composites $y = Ax$, where each column of $A$ is one antibody's
# [barcode](../book/glossary.md#barcode). We search for $A$ as in
# [Better decoders and better barcodes](07_better_decoders.ipynb). The search here is short;
# `cisi design` runs a longer one and writes the labelling sheet. Another seed ends at other
# barcodes, which can move the weakest markers and types by 0.1.

# %%
training = known.to_df()
n_channels = n_channels or sensing.twofold_channels(cells.n_vars)
n_trials = n_trials or sensing.default_trials(n_channels, cells.n_vars) * 3 // 50
barcodes = sensing.design_barcodes(training, n_channels, n_trials=n_trials, random_state=seed)
truth, composites = sensing.costain(new.to_df(), barcodes, slide, random_state=seed)

# %% [markdown]
# The learned decoder and the paper's [lasso](../book/glossary.md#lasso) decode the same composites,
# although these barcodes were not selected for the lasso.

# %%
learned = sensing.LearnedDecoder(barcodes, n_steps, random_state=seed).fit(training)
lasso = sensing.LassoDecoder(barcodes, random_state=seed)
lasso.fit(sensing.subsample(known, 6000, seed).to_df())
decoded = {"Learned": learned.predict(composites), "Lasso": lasso.predict(composites)}
r = pd.DataFrame({name: sensing.protein_correlations(truth, x) for name, x in decoded.items()})

# %% tags=["hide-input", "drift"]
basis = f"Composites simulated from {new.n_obs:,} cells of one image"
title = (
    f"{cells.n_vars} markers from {n_channels} channels: mean r {r['Learned'].mean():.2f} learned"
)
_, ax = plots.subplots(title)
long = r.rename_axis("Marker").melt(var_name="Decoder", value_name="r", ignore_index=False)
look = {"hue": "Decoder", "palette": [plots.OURS, plots.PAPER], "errorbar": None}
sns.barplot(long.reset_index(), x="Marker", y="r", **look).set(ylabel="Pearson's r with the truth")
sns.move_legend(ax, "center left", bbox_to_anchor=(1, 0.5))
plots.footnote(basis)
plt.show()

# %% [markdown]
# ## Which cell types survive?
#
# A correlation is not yet a finding. To type cells we train a random forest on the known cells and
# their labels, and apply it to the new image. Labels do not carry over perfectly even with every
# marker measured, so the fair reference for compression is the same forest on the full panel.

# %%
forest = CellTypeForest(n_trees, balance=None, max_per_type=800, random_state=seed)
forest.fit(training, known.obs["cell_type"])
panels = {"Full panel": truth, "Compressed": decoded["Learned"]}
votes = {name: forest.predict_proba(markers) for name, markers in panels.items()}
found = {name: vote.idxmax(axis=1) for name, vote in votes.items()}

# %% [markdown]
# [F1](../book/glossary.md#f1) is 1 when a type's cells are all found and no others are added. We
# score the types that have at least 1 cell in 200. A type survives if its two bars are about
# equally long. In the spleens' labels, [mphs](../book/glossary.md#mphs) are macrophages,
# [FDCs](../book/glossary.md#fdcs) follicular dendritic cells, and [noid](../book/glossary.md#noid)
# cells that the authors could not identify.

# %%
labels, least = new.obs["cell_type"], max(20, new.n_obs // 200)
f1 = pd.DataFrame({name: TypeAgreement(labels, vote, least).f1 for name, vote in votes.items()})
f1 = f1.loc[labels.value_counts().index.intersection(f1.index, sort=False)].head(25)

# %% tags=["hide-input", "drift"]
title = "Compression takes the mean F1 from {:.2f} to {:.2f}".format(*f1.mean())
_, ax = plots.subplots(title, height=1.4 + 0.24 * len(f1))
long = f1.rename(index=str).rename_axis("Type").melt(var_name="Panel", ignore_index=False)
look = {"hue": "Panel", "palette": [plots.GREY, plots.OURS], "errorbar": None}
sns.barplot(long.reset_index(), x="value", y="Type", **look)
ax.set(xlabel="F1", ylabel="Cell type, commonest first", xlim=(0, 1))
sns.move_legend(ax, "center left", bbox_to_anchor=(1, 0.5))
plots.footnote(basis)
plt.show()

# %% [markdown]
# Where both bars are short, the trouble is the transfer of labels between samples, and more
# channels would not cure it.
#
# Now paint the types back on the tissue. Errors that are scattered at random blur a map without
# moving its borders, so large structures are the last thing to go.

# %% tags=["hide-input", "drift"]
obs = pd.concat(found, names=["image", "cell"]).reset_index(name="cell_type").rename(index=str)
both = AnnData(obs=obs, obsm={"spatial": np.tile(new.obsm["spatial"], (2, 1))}, uns=new.uns)
same = (found["Full panel"] == found["Compressed"]).mean()
title = f"{same:.0%} of cells get the same type from simulated composites"
plots.tissue_map(both, "cell_type", title, images=list(found), only=f1.index[:8])
plt.show()

# %% [markdown]
# ## Which contacts survive?
#
# Compression moves no cell, so the [contact graph](../book/glossary.md#contact-graph) stays as it
# is and only its labels change. For each pair of types we take the
# [log odds](../book/glossary.md#log-odds) of contact from [Who touches whom](12_contacts.ipynb).
#
# What should we expect? Suppose that a share $q$ of the cells called $a$ really are $a$, likewise
# for $b$, and that the rest are a random sample of the tissue. A true odds ratio $R$ then shows as
#
# $$R' = 1 + q_a\,q_b\,(R - 1).$$
#
# Random errors pull every finding towards chance, but never across it.


# %%
def contacts(types):
    new.obs["cell_type"] = pd.Categorical(types)
    table = spatial.interactions(new).astype({"type_a": str, "type_b": str})
    return table.set_index(["type_a", "type_b"])


tables = {name: contacts(types) for name, types in found.items()}

# %% [markdown]
# We compare the pairs that have enough contacts to count.

# %%
full = tables["Full panel"].query("expected >= 20 and contacts >= 10")
odds = pd.DataFrame(
    {name: t["log_odds"].reindex(full.index) for name, t in tables.items()}
).dropna()
chapter.require(len(odds) >= 2, "cell types that are common enough to count their contacts")
agreement = odds.corr().iloc[0, 1]

# %% tags=["hide-input", "drift"]
_, ax = plots.subplots(f"Contact odds from the two panels correlate at {agreement:.2f}", height=4)
ax.scatter(odds["Full panel"], odds["Compressed"], s=14, alpha=0.7, linewidths=0)
ax.axline((0, 0), slope=1, color=plots.GREY, linewidth=0.8)
ax.set(xlabel="Log odds of contact, full panel", ylabel="Log odds of contact, compressed")
plots.footnote(f"{basis}; a point for each pair of types")
plt.show()

# %% [markdown]
# A *finding* is a pair that attracts or avoids (q < 0.05 in the test that allows for each type's
# own clumping) and is at least 1.5 times above or below chance. We ask two questions. Does a
# finding of the full panel keep its direction and significance? And if the compressed panel reports
# a finding, does the full panel confirm it?


# %%
def confirmed(claims, judge):
    strong = claims.query("spatial_q_value < 0.05 and expected >= 20 and abs(log_odds) > 0.405")
    other = judge.reindex(strong.index)
    agrees = np.sign(other["spatial_log_odds"]) == np.sign(strong["spatial_log_odds"])
    significant = other["spatial_q_value"] < 0.05
    return {"Same direction": agrees.mean(), "And significant": (agrees & significant).mean()}


fates = {
    "Findings of the full panel": confirmed(tables["Full panel"], tables["Compressed"]),
    "Findings of the compressed panel": confirmed(tables["Compressed"], tables["Full panel"]),
}

# %% tags=["drift"]
pd.DataFrame(fates).T.round(2)

# %% [markdown]
# The formula assumed random errors, and real ones are not: a cell is mistaken for a type that it
# resembles, and that type has haunts of its own. The map of changes shows where that happens. Red
# pairs seem closer after compression than they are, and blue pairs further apart. Grey pairs are
# too rare to judge.

# %% tags=["hide-input", "drift"]
common = f1.index[:10].astype(str)
change = (odds["Compressed"] - odds["Full panel"]).unstack()
change = change.combine_first(change.T).reindex(index=common, columns=common)
typical = change.abs().stack().median()
title = f"Among common types, the typical pair moves by {typical:.2f} in log odds"
change = change.rename_axis(index=None, columns=None)
plots.heatmap(change, title, label="Compressed − full panel", diverging=True, height=5.5)
plots.footnote(basis)
plt.show()

# %% [markdown]
# ## Beside the paper
#
# Neither paper made this experiment. The CISI-IMC paper does suggest that its twofold compression
# should carry over to larger panels, and these cells let us try that on a second kind of data.

# %% tags=["drift"]
chapter.compare("16_compressed_spleen", globals(), cells)

# %% [markdown]
# ## Takeaways
#
# - Judge a panel by the result that you need. Marker correlations, cell types and contact odds lose
#   different amounts.
# - Compare with a full panel put through the same analysis, or compression takes the blame for
#   every other error.
# - Random typing errors shrink spatial effects towards chance. Confusion between similar types can
#   also create effects, so confirm a new finding with the markers that define it uncompressed.
# - All of this can be rehearsed on cells that you already have, before any antibody is labelled.
#   A real slide will add faults that the simulation lacks.
#
# ## Exercises
#
# **Exercise 1 (derive).** Turn the formula for $R'$ around. Compression shows an odds ratio $R'$
# between two types, and you know the shares $q_a$ and $q_b$ of right calls. What was $R$?
#
# <details><summary>Hint</summary>
#
# It is the distance from 1 that shrinks, and not the ratio itself.
#
# </details>


# %% tags=["exercise"]
def true_ratio(seen, q_a, q_b):
    return ...


# %% tags=["solution"]
def true_ratio(seen, q_a, q_b):
    return 1 + (seen - 1) / (q_a * q_b)


# %% tags=["check"]
# Two types of a quarter each, whose neighbours are the other type twice as often as by chance.
rng = np.random.default_rng(seed)
a = rng.random(2_000_000) < 0.25
b = rng.random(len(a)) < np.where(a, 0.5, 1 / 6)
a, b = (np.where(rng.random(len(a)) < q, x, rng.permutation(x)) for x, q in [(a, 0.8), (b, 0.6)])
chapter.check(true_ratio(np.mean(a & b) / a.mean() / b.mean(), 0.8, 0.6), 2, tolerance=0.02)

# %% [markdown]
# **Exercise 2 (implement).** Compute one type's F1 from the true and the called labels.
#
# <details><summary>Hint</summary>
#
# F1 is twice the number of right calls, over the number of calls plus the number of true cells.
#
# </details>


# %% tags=["exercise"]
def f1_of(name, true, called):
    return ...


# %% tags=["solution"]
def f1_of(name, true, called):
    return 2 * np.sum((true == name) & (called == name)) / np.sum([true == name, called == name])


# %% tags=["check"]
true, called = labels.to_numpy(), found["Compressed"].to_numpy()
chapter.check([f1_of(name, true, called) for name in f1.index], f1["Compressed"])

# %% [markdown]
# **Exercise 3 (explore).** Type the cells from the lasso's output. Does its lower r cost cell types
# too?

# %% tags=["solution", "drift"]
lasso_f1 = TypeAgreement(labels, forest.predict_proba(decoded["Lasso"]), least).f1[f1.index].mean()
chapter.say(
    f"The mean F1 is {lasso_f1:.2f} with the lasso, {f1['Compressed'].mean():.2f} with the learned "
    f"decoder and {f1['Full panel'].mean():.2f} with the full panel. A forest relies on dim "
    "values too, which r hardly notices, so always score the types themselves."
)

# %% [markdown]
# ## References
#
# - Goltsev et al. (2018). Deep profiling of mouse splenic architecture with CODEX multiplexed
#   imaging. *Cell* 174, 968–981.
#   [doi:10.1016/j.cell.2018.07.010](https://doi.org/10.1016/j.cell.2018.07.010)
# - *Compressed sensing expands the multiplexity of imaging mass cytometry* (the CISI-IMC paper).
#   Data and code: [BodenmillerGroup/CISI-IMC](https://github.com/BodenmillerGroup/CISI-IMC)
