# ---
# jupyter:
#   cisi:
#     quick: {max_cells: 1500, n_steps: 50, n_trees: 10}
# ---

# %% [markdown]
# # Cell types after decompression

# %% tags=["parameters"]
data = "cisi-imc-evaluation"  # measured composites; "cisi-imc" simulates them; or your own table
conjugate_error = 0.2  # of a simulated slide: log-normal SD of each conjugate's strength
background = 0.2  # of a simulated slide: as a share of each channel's median
max_cells = 20_000  # larger tables are subsampled
n_steps = 600  # training steps of the learned decoder
n_trees = 100  # in each forest
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from sklearn.metrics import f1_score, roc_auc_score

from cisi_helpers import plots
from cisi_helpers.book import chapter
from cisi_helpers.phenotyping import (
    UNLABELLED,
    CellTypeForest,
    TypeAgreement,
    XShift,
    apply_gates,
    confident_types,
    gated_probabilities,
    gates_fit,
    held_out_probabilities,
    median_profiles,
    paper_gates,
    rose,
    scale_markers,
    types_from_gates,
)
from cisi_helpers.sensing import LassoDecoder, LearnedDecoder, Slide, cell_groups

# %%
slide = Slide(shot_noise=True, conjugate_error=conjugate_error, background=background)
experiment = chapter.load_experiment(data, slide, max_cells, seed)
truth, composites, barcodes = experiment.truth, experiment.composites, experiment.barcodes
basis = f"{'Measured' if experiment.measured else 'Simulated'} composites of {len(truth):,} cells"
if "subject" in experiment.cells.obs:
    basis += f"; tissues: {experiment.cells.obs['subject'].nunique()}"

# %% [markdown]
# **Time:** about 45 minutes. **You will learn to**
#
# - type cells with gates and a random forest;
# - keep rare types from being drowned out, with ROSE;
# - read a confusion matrix by row and by column;
# - say what F1 and AUROC each measure, and why they differ.
#
# ## The question
#
# Few studies need a protein's exact level. Most need to know what each cell *is*. A
# [decoder](../book/glossary.md#decoder) can be wrong about levels and still right about types, so
# we type every cell twice, from the truth and from decoded values, and count how often the answers
# agree.
#
# We use the [co-stain](../book/glossary.md#co-stain) and the two decoders of
# [the last chapter](05_composites.ipynb): the paper's [lasso](../book/glossary.md#lasso), and our
# small neural network. The note above says whether the [composites](../book/glossary.md#composite)
# were measured. **Simulated ones favour the learned decoder**, which trains on faults of the same
# kinds.

# %%
decoders = {
    "lasso": LassoDecoder(barcodes, experiment.dictionary, tolerance=0.02, n_blocks=200),
    "learned": LearnedDecoder(barcodes, n_steps, random_state=seed),
}
decoded = {name: experiment.fit(decoder).predict(composites) for name, decoder in decoders.items()}

# %% [markdown]
# ## Gates
#
# The paper first puts each protein on a scale from 0 to 1. An
# [arcsinh](../book/glossary.md#arcsinh) draws in the bright cells; then the dimmest cell becomes 0,
# and the 99.99th percentile 1.

# %%
logged = np.arcsinh(truth)
scaled = ((logged - logged.min()) / (logged.quantile(0.9999) - logged.min())).clip(0, 1).fillna(0)
print("The same as the package's scaling:", np.allclose(scaled, scale_markers(truth), atol=1e-4))

# %% [markdown]
# A [gate](../book/glossary.md#gate) is a set of thresholds on that scale, all of which a cell must
# meet. A cell in several gates takes the type whose first marker is highest. The paper's gates are
# a plain table, which you can edit here or give to `cisi annotate --gates`.

# %%
gates = paper_gates()
gates.set_index(["cell_type", "marker"]).astype(str).fillna("")

# %% [markdown]
# | Short name | Cell type |
# |---|---|
# | B, Plasma | B cells, and the plasma cells that they become |
# | Tc, Th, Treg | Cytotoxic, helper and regulatory T cells |
# | NK, Neut | Natural killer cells and neutrophils |
# | Macro1, Macro2 | Macrophages that are bright in CD68 or in CD163 |
# | migDC, pDC | Migratory and plasmacytoid dendritic cells |
# | Endo, Fibro | Endothelial cells and fibroblasts |
#
# These gates need the paper's markers. For another panel we take the table's own cell types, or
# [X-shift](11_xshift.ipynb) clusters if it has none.

# %%
use_gates, obs = gates_fit(gates, truth.columns), experiment.cells.obs
if use_gates:
    source, labels = "the paper's gates", apply_gates(scaled, gates).astype(object)
elif "cell_type" in obs and obs["cell_type"].nunique() > 1:
    source, labels = "the table's own cell types", obs["cell_type"].astype(object)
else:
    clusters = XShift(random_state=seed).fit_predict(truth)
    source, labels = "X-shift clusters", pd.Series(clusters, truth.index).map("cluster {}".format)

# %% [markdown]
# Cells outside every gate have no label, and the types differ greatly in size.

# %%
labels = labels.where(labels != UNLABELLED)
sizes = labels.value_counts().sort_index().sort_values(ascending=False, kind="stable")
chapter.require((sizes >= 20).sum() >= 2, "two cell types of 20 cells or more")
print(f"Labels come from {source}, and cover {labels.notna().mean():.0%} of the cells.")
print(f"The {len(sizes)} types have from {sizes.min():,} to {sizes.max():,} cells.")

# %% [markdown]
# ## A forest, and fairness to rare types
#
# A gate looks at a few markers and misses cells just under its threshold. So the gated cells
# serve only as examples for a [random forest](../book/glossary.md#random-forest): many decision
# trees, each grown on a resample of them, whose share of votes is a probability for each type.
#
# A forest that sees few cells of a type rarely votes for it. [ROSE](../book/glossary.md#rose) tops
# up each type to the size of the largest. A new cell is a real one plus Gaussian noise, whose SD in
# marker $j$ is
#
# $$h_j = \left(\frac{4}{(p + 2)\, n}\right)^{1 / (p + 4)} \sigma_j$$
#
# for a type of $n$ cells with SD $\sigma_j$, and $p$ markers. Plain copies would only let the trees
# memorise the few real cells. We try it on the commonest type and a rare one.

# %%
common, rare = sizes.index[0], sizes.index[sizes >= 20][-1]
members = scaled[labels == rare].to_numpy(float)
n, p = members.shape
bandwidth = (4 / ((p + 2) * n)) ** (1 / (p + 4)) * members.std(axis=0)
rng = np.random.default_rng(seed)
added = rng.normal(members[rng.integers(n, size=sizes[common] - n)], bandwidth)

# %% [markdown]
# The package's `rose` does this for every type, and appends the new cells to the real ones.

# %%
pair = labels.isin([common, rare])
grown, _ = rose(scaled[pair], labels[pair], random_state=seed)
print("The same as the package's new cells:", np.allclose(added, grown[pair.sum() :]))

# %% tags=["hide-input"]
groups = {common: scaled[labels == common], "Added by ROSE": grown[pair.sum() :]}
points = pd.concat(groups | {rare: scaled[labels == rare]}, names=["Cells"]).reset_index("Cells")
contrast = scaled[labels == rare].mean() - scaled[labels == common].mean()
x, y = contrast.idxmin(), contrast.idxmax()
figure, ax = plots.subplots(f"ROSE adds {len(added):,} cells around the {n} real ones of {rare}")
palette = {common: plots.ORANGE, "Added by ROSE": plots.SKY, rare: "black"}
sns.scatterplot(points, x=x, y=y, hue="Cells", palette=palette, s=12, lw=0, ax=ax)
ax.set(xlabel=f"{x} (scaled)", ylabel=f"{y} (scaled)")
plots.footnote("True protein levels, before any compression")
plt.show()

# %% [markdown]
# ## Two forests
#
# The first forest learns from the truth. The second never sees the truth: it is trained on decoded
# values, from gates applied to those values, just as it would be in a real study. (Without gates,
# each forest learns the labels on half of the cells and types the other half.)


# %%
def type_probabilities(table, balance="rose"):
    forest = CellTypeForest(n_trees, balance, random_state=seed)
    if use_gates:
        return gated_probabilities(table, gates, forest)
    return held_out_probabilities(table, labels, cell_groups(experiment.cells)[0], forest)


# %% [markdown]
# Cells to which the first forest gives a top probability above 0.8 are the reference. The rest are
# set aside: they are ambiguous, or of a kind, such as tumour cells, that the panel has no marker
# for.

# %% tags=["drift"]
from_truth = type_probabilities(truth)
reference = confident_types(from_truth, 0.8) if use_gates else labels.fillna(UNLABELLED)
scored = reference != UNLABELLED
votes = {name: type_probabilities(table) for name, table in decoded.items()}
print(f"The reference holds {scored.mean():.0%} of the cells.")

# %% [markdown]
# ## Who is mistaken for whom
#
# A [confusion matrix](../book/glossary.md#confusion-matrix) counts cells by their reference type
# and by the type found after decoding. With each row divided by its sum, the diagonal is
# [recall](../book/glossary.md#recall): of the real B cells, how many were found?

# %%
real = reference[scored].astype(str).rename("Reference type")
called = votes["lasso"][scored].idxmax(axis=1).rename("Type after the lasso")
types = sorted({*real, *called})
counts = pd.crosstab(real, called).reindex(index=types, columns=types, fill_value=0)
recall = np.diag(counts) / counts.sum(axis=1)
precision = np.diag(counts) / counts.sum(axis=0)


# %% tags=["hide-input", "drift"]
def plot_confusion(counts, title):
    percent = (100 * counts.div(counts.sum(axis=1), axis=0)).rename(plots.shorten)
    plots.subplots(title, height=np.clip(2.4 + 0.24 * len(counts), 3.2, 9))
    look = {
        "annot": True,
        "fmt": ".0f",
        "annot_kws": {"size": 8},
        "mask": ~(percent > 0.5).to_numpy(),
    }
    names = {"xticklabels": list(map(plots.shorten, percent)), "yticklabels": True}
    sns.heatmap(
        percent, vmin=0, vmax=100, cmap="Blues", cbar_kws={"label": "% of the row"}, **look, **names
    )
    plots.footnote(basis)
    plt.show()


title = f"Recall: after the lasso, {(real == called).mean():.0%} of cells keep their type"
plot_confusion(counts, title)

# %% [markdown]
# Turn the table round, and the diagonal is [precision](../book/glossary.md#precision): of the cells
# that were called B, how many are?

# %% tags=["hide-input", "drift"]
title = f"Precision: in the median type, {precision.median():.0%} of the calls are right"
plot_confusion(counts.T, title)

# %% [markdown]
# The two can be far apart for a rare type. If a few per cent of a common type stray into it, its
# recall is untouched, yet the strays may outnumber its real cells.
#
# ## F1 and AUROC
#
# [F1](../book/glossary.md#f1) is the harmonic mean of precision and recall, so it is high only if
# both are. `TypeAgreement` computes it for the types that have at least 20 reference cells.

# %%
agreement = {name: TypeAgreement(reference, found) for name, found in votes.items()}
f1 = pd.DataFrame({name: result.f1 for name, result in agreement.items()})
by_hand = (2 * precision * recall / (precision + recall)).fillna(0)
print("The same as the package's F1:", np.allclose(by_hand[f1.index], f1["lasso"]))

# %% [markdown]
# [AUROC](../book/glossary.md#auroc) is the chance that a cell of the type gets a higher probability
# for it than a cell of another type. It judges the ranking and not the final call, and it does not
# notice how rare a type is, so it is the kinder score.

# %% tags=["drift"]
auroc = pd.DataFrame({name: result.auroc for name, result in agreement.items()})
if not use_gates:
    print(f"Mean F1 with no compression at all: {TypeAgreement(reference, from_truth).mean_f1:.2f}")
pd.DataFrame({"Mean F1": f1.mean(), "Mean AUROC": auroc.mean()}).round(2)

# %% tags=["hide-input", "drift"]
title = "Mean F1: " + ", ".join(f"{name} {score:.2f}" for name, score in f1.mean().items())
figure, axes = plots.subplots(title, 1, 2, height=1.4 + 0.22 * min(len(f1), 40), sharey=True)
palette = {"lasso": plots.PAPER, "learned": plots.OURS}
for ax, (score, table) in zip(axes, {"F1": f1, "AUROC": auroc}.items(), strict=True):
    tidy = table[:40].reset_index(names="Type").melt("Type", var_name="Decoder", value_name=score)
    sns.barplot(
        tidy, x=score, y="Type", hue="Decoder", palette=palette, legend=score != "F1", ax=ax
    )
    ax.set(xlim=(0, 1), ylabel="")
sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
plots.footnote(basis)
chapter.show(pd.concat({"F1": f1, "AUROC": auroc}, axis=1))

# %% [markdown]
# ## Do the types still look like themselves?
#
# Finally, the median of each scaled protein in each type, as called by each forest from its own
# data. In a real study this is the only one of these checks that you can make.

# %%
profiles = {"truth": median_profiles(truth, reference).reindex(f1.index)}
for name, table in decoded.items():
    found = votes[name].idxmax(axis=1).where(scored)
    profiles[name] = median_profiles(table, found).reindex(f1.index)
alike = {name: profiles["truth"].stack().corr(profiles[name].stack()) for name in decoded}

# %% tags=["hide-input", "drift"]
title = "Correlation with the true profiles: " + ", ".join(f"{a} {r:.2f}" for a, r in alike.items())
plots.heatmap(profiles, title, label="Median scaled expression", columns=1)
plots.footnote(basis)
chapter.show(pd.concat(profiles))

# %% [markdown]
# ## Beside the paper
#
# The paper's scores come from measured composites. On a simulated slide ours can only show whether
# they are plausible. Either way they rest on one staining run, and which types suffer depends on
# which conjugates happen to be off.

# %% tags=["drift"]
chapter.compare("06_cell_types", globals(), experiment.cells)

# %% [markdown]
# ## Takeaways
#
# - Cell types can survive errors in protein levels, because a forest draws on all the markers.
# - Read precision as well as recall, above all for rare types. A high AUROC alone proves little.
# - These scores cover the confidently typed cells only. Give every common cell in your tissue a
#   marker, or it will be forced into some other type.
# - The paper's scale assumes that every type is present. For your own tissue use `cisi annotate`,
#   which does not (exercise 3).
#
# ## Exercises
#
# **Exercise 1 (derive).** A type makes up a share $s$ of the cells. A classifier finds 90% of them,
# and also gives this type to 2% of all other cells. Derive its $F_1$ as a function of $s$.
#
# <details><summary>Hint</summary>
#
# Write the true and the false calls as shares of all cells. Precision follows from those.
#
# </details>


# %% tags=["exercise"]
def f1_of_share(s):
    return ...


# %% tags=["solution"]
def f1_of_share(s):
    # F1 is twice the true calls over (real cells + all calls). At s = 1% it is under one half.
    return 2 * 0.9 * s / (s + 0.9 * s + 0.02 * (1 - s))


# %% tags=["check"]
who, luck = np.random.default_rng(seed).random((2, 200_000))
shares = (0.02, 0.1, 0.5)
simulated = [f1_score(who < s, luck < np.where(who < s, 0.9, 0.02)) for s in shares]
chapter.check([f1_of_share(s) for s in shares], simulated, tolerance=0.04)

# %% [markdown]
# **Exercise 2 (implement).** Compute AUROC from its definition, given the probabilities of the
# cells that are of a type and of those that are not. A tie counts as half.
#
# <details><summary>Hint</summary>
#
# `np.subtract.outer(inside, outside)` compares every pair.
#
# </details>


# %% tags=["exercise"]
def area_under_roc(inside, outside):
    return ...


# %% tags=["solution"]
def area_under_roc(inside, outside):
    lead = np.subtract.outer(inside, outside)
    return (lead > 0).mean() + (lead == 0).mean() / 2


# %% tags=["check"]
is_of_type = np.arange(300) < 100
probability = (np.random.default_rng(seed).random(300) / 2 + is_of_type / 5).round(1)
answer = area_under_roc(probability[is_of_type], probability[~is_of_type])
chapter.check(answer, roc_auc_score(is_of_type, probability))

# %% [markdown]
# **Exercise 3 (explore).** Simulate a tissue without neutrophils, in which MPO is only background.
# How many does the gate MPO > 0.3 find on the paper's scale? And `types_from_gates`?

# %% tags=["solution"]
noise = pd.DataFrame({"MPO": np.random.default_rng(seed).poisson(12, 2000) / 60})
gate = paper_gates().query("cell_type == 'Neut'")
invented = (apply_gates(scale_markers(noise), gate) == "Neut").mean()
remaining = (types_from_gates(noise, gate)["cell_type"] == "Neut").mean()
chapter.say(
    f"The paper's scale stretches the noise up to 1, and {invented:.0%} of the cells pass. "
    f"`types_from_gates` first asks whether any stand out from the background: {remaining:.0%} do."
)

# %% [markdown]
# **Exercise 4 (explore).** Does ROSE matter? Type the lasso's cells again with `balance=None`.

# %% tags=["solution", "drift"]
without = TypeAgreement(reference, type_probabilities(decoded["lasso"], balance=None))
chapter.say(
    f"Mean F1 is {f1['lasso'].mean():.2f} with ROSE and {without.mean_f1:.2f} without. Balancing "
    "moves borderline cells towards the rare types, which raises their recall and can lower their "
    "precision, so F1 may go either way."
)

# %% [markdown]
# **Exercise 5 (explore).** How much does the threshold of 0.8 flatter the result? Take the first
# forest's types as the reference at thresholds from 0 to 0.8.

# %% tags=["solution", "drift"]
rows = {}
for threshold in (0.0, 0.4, 0.6, 0.8):
    sure = confident_types(from_truth, threshold)
    score = TypeAgreement(sure, votes["lasso"], min_cells=5).mean_f1
    rows[f"above {threshold}"] = {"share scored": (sure != UNLABELLED).mean(), "mean F1": score}
chapter.say(
    "A lower threshold lets in cells that even the truth cannot type, and on those two forests "
    "agree less. Always report an F1 together with the share of cells that it covers."
)
pd.DataFrame(rows).T.round(2)

# %% [markdown]
# ## References
#
# - Menardi and Torelli (2014). Training and assessing classification rules with imbalanced data.
#   *Data Mining and Knowledge Discovery* 28, 92–122.
#   [doi:10.1007/s10618-012-0295-5](https://doi.org/10.1007/s10618-012-0295-5)
# - *Compressed sensing expands the multiplexity of imaging mass cytometry* (the CISI-IMC paper).
#   Data and code: [BodenmillerGroup/CISI-IMC](https://github.com/BodenmillerGroup/CISI-IMC)
