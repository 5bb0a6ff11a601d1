# ---
# jupyter:
#   cisi:
#     quick: {data: simulated-spleens, n_simulated: 4000}
# ---

# %% [markdown]
# # MRL/lpr staging

# %% tags=["parameters"]
data = "four-spleens"  # "nine-spleens", another name from the catalog, or your own cell table
reference = None  # the healthy condition; None looks for a name such as "control"
n_niches = None  # None takes one for each thousand cells, from 5 to 100
stages = None  # the stages from first to last; None takes those of the donors
n_simulated = 12_000  # cells in each simulated spleen
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from scipy import special

from cisi_helpers import plots, spatial
from cisi_helpers.book import chapter
from cisi_helpers.datasets import simulate_cohort
from cisi_helpers.spatial import obs_columns, staging

cells = chapter.load_tissue(
    data, also="The later stages are simulated, and one section uses donors"
)
is_spleen = chapter.is_spleen(cells)
by = "stage" if is_spleen else "condition"
chapter.require(by in cells.obs and cells.obs[by].nunique() > 1, "at least two conditions")

# %% [markdown]
# **Time:** about 70 minutes. **You will learn to**
#
# - compare conditions across animals, even when there is only one diseased animal;
# - split a change in contacts into abundance and attraction;
# - follow compartments into disease through their niches;
# - stage a disease, score the stages on subjects held out, and show the evidence.
#
# ## The animal is the replicate
#
# [MRL/lpr](../book/glossary.md#mrl-lpr) mice develop a disease like lupus, and their spleens change
# with it. We compare its first stage with healthy controls, starting from each animal's count of
# each cell type.

# %%
groups = spatial.images_by_condition(cells, reference, by)
control, case = list(groups)[:2]
animal = obs_columns.samples(cells)
counts = obs_columns.tally(animal, cells.obs["cell_type"].array)
controls, cases = (list(animal[cells.obs[by] == name].unique()) for name in (control, case))
print(f"Samples: {len(controls)} in {control!r} and {len(cases)} in {case!r}")

# %% [markdown]
# To say *what* changes, it is tempting to count cells in both groups and apply a $\chi^2$ test. Try
# that first on two samples of the **same** condition, where there is no disease to find.

# %%
if len(controls) > 1:
    pair = counts.loc[controls[:2]].loc[:, lambda both: both.sum() > 0]
    totals, pooled = pair.sum(axis=1), pair.sum() / pair.to_numpy().sum()
    difference = pair.div(totals, axis=0).diff().iloc[1]
    naive_p = special.chdtrc(1, difference**2 / (pooled * (1 - pooled) * (1 / totals).sum()))
    print(f"{(naive_p < 0.05).sum()} of {len(naive_p)} cell types differ at p < 0.05")

# %% [markdown]
# Such a test answers whether two *sections* differ, and with enough cells they always do. The
# question is whether disease moves a value further than healthy animals differ among themselves.
# So each animal gives one number, here the log of a type's share, and the test runs across
# animals.
#
# ## The single-case test
#
# That even works for one animal $x$ against $n$ controls with mean $\bar c$ and standard deviation
# $s$. If the animal were one more control, $x - \bar c$ would have the variance
# $\sigma^2 (1 + 1/n)$: its own, and that of the mean. With $s$ for $\sigma$, this gives Crawford
# and Howell's [single-case test](../book/glossary.md#single-case-test):
#
# $$t = \frac{x - \bar c}{s\,\sqrt{1 + 1/n}}, \qquad n - 1 \text{ degrees of freedom.}$$


# %%
def single_case(x, c):
    t = (x - c.mean()) / (c.std() * np.sqrt(1 + 1 / len(c)))
    return 2 * special.stdtr(len(c) - 1, -np.abs(t))


log_share = np.log((counts + 0.5).div(counts.sum(axis=1), axis=0))
by_hand = single_case(log_share.loc[cases[0]], log_share.loc[controls])

# %% [markdown]
# The package picks this test, a test of two groups or a paired test, as the design requires. For
# the same animal it should give nearly the same p-values. They are not identical, because it takes
# the log of the controls' mean share: a mean of logs falls when patchy tissue is sampled less, and
# would find a difference between a biopsy and a resection of one organ. It also allows more
# variance to an animal with fewer cells.

# %%
alone = cells[animal.isin([*controls, cases[0]])]
package = spatial.compare_abundance(alone, reference=control, by=by).set_index("cell_type")
commonest = counts.sum().nlargest(6).index
single = pd.DataFrame({"p by hand": by_hand, "p by the package": package["p_value"]}).loc[commonest]
single.round(3)

# %% [markdown]
# With three controls, $p < 0.05$ needs $|t| > 4.3$, where a z-score would need 2. The result is
# about that animal, and says nothing of how typical it is. Now the whole comparison: abundances,
# contacts and [odds](../book/glossary.md#log-odds).

# %%
table = spatial.interactions(cells)
comparison = spatial.compare_conditions(cells, control, by=by, table=table)
abundance, contacts, odds, drivers = (
    frame[frame["condition"] == case]
    for frame in (comparison.abundance, comparison.contacts, comparison.odds, comparison.drivers)
)
abundance = abundance.set_index("cell_type").dropna(subset="change")

# %% tags=["hide-input"]
shown = abundance.loc[abundance["change"].abs().nlargest(30).index].sort_values("change")
kinds = {
    "q < 0.05": plots.BLUE,
    "p < 0.05 only": plots.SKY,
    "Not shown to differ": plots.LIGHT_GREY,
}
kind = np.select(
    [shown["q_value"] < 0.05, shown["p_value"] < 0.05], list(kinds)[:2], list(kinds)[2]
)
title = f"The cell types that gain and lose in {case!r}, against {control!r}"
_, ax = plots.subplots(title, height=1.3 + 0.19 * len(shown))
sns.barplot(x=shown["change"], y=shown.index.astype(str), hue=kind, palette=kinds, errorbar=None)
ax.set(xlabel="Change in the mean share (natural log)", ylabel="")
basis = f"{len(cases)} against {len(controls)} samples (test: {shown['test'].iloc[0]})"
plots.footnote(basis)
chapter.show(shown[["mean_reference", "mean_condition", "change", "p_value", "q_value"]], 3)

# %% [markdown]
# In the spleens, [DN T cells](../book/glossary.md#dn-t-cells) are T cells with neither CD4 nor CD8,
# [mphs](../book/glossary.md#mphs) are macrophages, [FDCs](../book/glossary.md#fdcs) follicular
# dendritic cells, and [noid](../book/glossary.md#noid) unidentified cells. A small study misses
# real changes, so a large p-value is no proof that nothing changed. The
# [q-value](../book/glossary.md#q-value) allows for testing many types at once.
#
# ## More cells, or stickier cells?
#
# Two types can meet more often because there are more of them, or because they attract each other
# more. A count is its expectation times its odds, so in logs the two causes add up:
#
# $$
# \Delta \ln(\text{contacts}) =
# \underbrace{\Delta \ln(\text{expected})}_{\text{abundance}} +
# \underbrace{\Delta \ln(\text{odds})}_{\text{attraction}}.
# $$
#
# Each point is a pair of types. The nearer the points lie to the diagonal, the more that cause
# explains.

# %%
causes = {"Abundance": "from_abundance", "Attraction": "from_attraction"}
explained = pd.Series({k: drivers[part].corr(drivers["change"]) ** 2 for k, part in causes.items()})

# %% tags=["hide-input"]
title = f"{explained.idxmax()} explains more of the change in contacts"
names = [f"{name}: R² = {r2:.2f}" for name, r2 in explained.items()]
_, axes = plots.grid(title, names, row_height=3.2, sharex=True, sharey=True)
for ax, part in zip(axes, causes.values(), strict=True):
    ax.scatter(drivers[part], drivers["change"], s=10, alpha=0.6, linewidths=0)
    ax.axline((0, 0), slope=1, color=plots.GREY, linewidth=0.8)
    ax.set(xlabel="Change from this cause (log)")
axes[0].set(ylabel="Change in contacts (log)")
plots.footnote(basis)
plt.show()

# %% [markdown]
# The paper also sums up a whole animal. It turns each pair's value into a z-score against the
# controls, and reports $\chi = \sqrt{\sum z^2}$, once for contacts and once for odds. With few
# controls some standard deviations are tiny by luck, so $\chi$ describes and does not test.

# %%
chi = comparison.chi.set_index("subject")[["contacts", "odds"]].dropna()
chi.head(12).add_prefix("χ of ").round(1)

# %% [markdown]
# ## Niches as tracers
#
# Diseased tissue is hard to annotate, because its [compartments](../book/glossary.md#compartment)
# blur. But some [i-niches](13_niches.ipynb) keep to one compartment in healthy tissue, with over
# 90% of their cells. Counting those niches in every animal shows what became of the compartment.
# Where nobody has annotated compartments, we infer four zones.

# %%
composition = spatial.find_niches(cells, n_niches, random_state=seed)
is_control = cells.obs[by] == control
if "compartment" not in cells.obs or cells.obs["compartment"][is_control].isna().all():
    cells.obs["compartment"] = spatial.infer_compartments(cells, random_state=seed)
cells.obs["healthy compartment"] = cells.obs["compartment"].where(is_control)
homes = spatial.niche_compartments(cells, "healthy compartment")
fate = spatial.trace_compartments(cells, homes).groupby("compartment").sum()

# %% tags=["hide-input", "drift"]
if len(fate):
    _, ax = plots.subplots("What became of the niches that mark each healthy compartment", height=3)
    long = (100 * fate[controls + cases]).melt(var_name="Sample", ignore_index=False).reset_index()
    long["Condition"] = np.where(long["Sample"].isin(controls), control, case)
    look = {"hue": "Condition", "dodge": True, "jitter": False, "size": 7, "alpha": 0.7}
    sns.stripplot(long, x="compartment", y="value", **look)
    ax.set(xlabel="Healthy compartment", ylabel="Cells in its tracer niches (%)", ylim=(-1, None))
    plots.footnote("A point for each sample")
    chapter.show(100 * fate[controls + cases], 1)
else:
    chapter.say("No niche keeps to one compartment here, so there are no tracers.")

# %% [markdown]
# Disease also brings surroundings that healthy tissue hardly has. This is the niche that grew most.

# %%
growth = spatial.compare_abundance(cells, "niche", control, by=by)
novel = growth[growth["condition"] == case].set_index("niche")["change"].idxmax()
novel_type = composition.loc[novel].idxmax()

# %% tags=["hide-input"]
name = f"Cells ringed mostly by {novel_type}"
paint = np.where(cells.obs["niche"] == novel, name, "other")
title = f"The niche that grew most in {case!r}"
plots.tissue_map(
    cells, paint, title, images=[groups[control][0], groups[case][0]], only=[], dots=[name]
)
plt.show()

# %% [markdown]
# ## The paper's stages
#
# The paper [stages](../book/glossary.md#staging) MRL/lpr spleens by two signs: the marginal zone
# macrophages disappear, and B220(+) DN T cells pile up. Neither sign is **early**, one is
# **intermediate**, and both are **late**. The rule does not diagnose, and applies to MRL/lpr
# animals only.
#
# The paper gives no thresholds. We call the zone lost below a third of the controls' share, and
# DN T cells high above eight times theirs. Both lie about twofold beyond MRL-4, the one measured
# MRL/lpr spleen that ships with this book. **MRL-4 set these thresholds, so it cannot validate
# them.** `data = "nine-spleens"` puts them to the test on five more.
#
# For the later stages we have only a **simulated** cohort. The simulator plants the course that the
# paper describes, so it shows how the rule behaves, and is no evidence about mice.

# %%
course = simulate_cohort(n_cells=n_simulated, markers=False, random_state=seed)
staged = {"A simulated cohort": spatial.stage_spleens(course)}
if {staging.MARGINAL_ZONE, staging.DOUBLE_NEGATIVE} <= set(counts):
    staged["The loaded spleens"] = spatial.stage_spleens(cells, None if is_spleen else control)
planted = course.obs.groupby("subject", observed=True)["stage"].first().astype(str)
n_right = (staged["A simulated cohort"]["stage"] == planted)[planted != "control"].sum()

# %% tags=["hide-input"]
title = f"Two signs give {n_right} of 6 simulated MRL/lpr spleens their stage"
figure, axes = plots.grid(title, list(staged), row_height=3.3, sharex=True, sharey=True)
colours = plots.category_colours(["control", "early", "intermediate", "late"])
for ax, evidence in zip(axes, staged.values(), strict=True):
    signs = evidence[["zone_ratio", "dn_ratio"]].clip(lower=0.02)  # to show on a log scale
    ax.scatter(*signs.to_numpy().T, c=evidence["stage"].map(colours), s=45, alpha=0.7)
    ax.axvline(staging.ZONE_LOST_BELOW, color=plots.GREY, linestyle="--", linewidth=1)
    ax.axhline(staging.DN_HIGH_ABOVE, color=plots.GREY, linestyle="--", linewidth=1)
    ax.set(xscale="log", yscale="log", xlabel="Marginal zone macrophages / controls")
axes[0].set(ylabel="DN T cells / controls")
plots.colour_key(figure, colours)
chapter.show(pd.concat(staged)[["zone_ratio", "dn_ratio", "stage"]])

# %% tags=["hide-input"]
signs = [staging.MARGINAL_ZONE, staging.DOUBLE_NEGATIVE, "B cells", "CD4(+) T cells"]
steps = course.obs["image"].cat.categories[[0, 3, 6, 8]]
title = "Simulated: the marginal zone fades and DN T cells spread"
plots.tissue_map(course, "cell_type", title, images=steps, only=signs, columns=4)
plt.show()

# %% [markdown]
# ## Staging real donors
#
# A rule of two signs needs an expert who knows the disease. With several subjects at each stage,
# the signs can be learnt instead, and the result can be scored. We try that on another autoimmune
# disease: type 1 diabetes, in which the pancreas loses the beta cells that make insulin.

# %%
donors = chapter.load("islets")
order = stages or list(donors.obs["stage"].cat.categories)
donors.obs.groupby("stage", observed=True)[["subject", "image"]].nunique()

# %% [markdown]
# `stage_subjects` describes each donor by the share of every cell type and of every kind of
# contact. Then it [holds each donor out](../book/glossary.md#held-out) in turn:
#
# 1. Among the *other* donors, it keeps the features that differ between the stages.
# 2. It joins the stages' means, in order, into a course of the disease.
# 3. It places the held-out donor at the nearest point of that course.
#
# Step 1 must be repeated for each donor. Choosing features on all twelve would let the answer leak
# into the test. The method has no setting to tune.

# %%
result = spatial.stage_subjects(donors, order)
calls = result.subjects
n_staged = (calls["predicted"] == calls["stage"]).sum()

# %% tags=["hide-input"]
_, ax = plots.subplots(f"{n_staged} of {len(calls)} held-out subjects get their stage", height=3)
calls["Call"] = np.where(calls["predicted"] == calls["stage"], "Right", "Wrong")
look = {"hue": "Call", "palette": {"Right": plots.BLUE, "Wrong": plots.RED}, "size": 8}
sns.swarmplot(calls, x="position", y="stage", **look)
for border in np.arange(1, len(order)) - 0.5:
    ax.axvline(border, color=plots.GREY, linestyle="--", linewidth=1)
ax.set_xticks(range(len(order)), order)
ax.set(xlabel="Position on the course, from the other subjects", ylabel="Known stage")
source = "Measured" if donors.uns["data"] == "islets" else "Simulated"
plots.footnote(f"{source}; a point for each subject")
chapter.show(calls[["stage", "position", "predicted"]])

# %% [markdown]
# Points near a dashed line are close calls, and twelve subjects give only a rough estimate. So look
# at the evidence. These are the features that were kept most often, and most strongly.

# %%
support = result.evidence.groupby("feature")["F"].agg(["count", "median"])
support = support.sort_values(["count", "median"], ascending=False)
support.head(5).set_axis(["Subjects that it staged", "Median F"], axis=1).round(1)

# %% tags=["hide-input"]
features = list(support.index[:3])
_, axes = plots.grid("The evidence: the three strongest features, by known stage", features)
for ax, feature in zip(axes, features, strict=True):
    share = 100 * result.shares[feature]
    sns.stripplot(x=calls["stage"], y=share, jitter=False, alpha=0.7, size=6, ax=ax)
    ax.set(xlabel="", ylabel=f"Share of {'contacts' if ' with ' in feature else 'cells'} (%)")
plots.footnote(f"{source}; a point for each subject")
chapter.show(100 * result.shares[features])

# %% [markdown]
# Nobody told the method about beta cells. In the real donors it finds them, and their contacts add
# little, since those follow the number of beta cells. That is the lesson of the section on
# abundance and attraction again.
#
# ## Beside the paper
#
# The paper compares three early spleens with three controls. With one early spleen, its counts of
# significant changes cannot be checked, but the direction and size of each change can.

# %%
chapter.compare("14_staging", globals(), cells)

# %% [markdown]
# ## Takeaways
#
# - More cells make one animal's value more exact. Only more animals make a comparison stronger.
# - One animal can be tested against several controls, but the result is about that animal.
# - Before you credit a change in contacts to attraction, subtract the change in abundance.
# - Score a staging on subjects that it never saw, and give each stage with its evidence.
#
# ## Exercises
#
# **Exercise 1 (derive).** A colleague calls an animal abnormal if its z-score against $n$ controls,
# $(x - \bar c) / s$, lies beyond $\pm 1.96$. Derive how often that happens to a healthy animal.
#
# <details><summary>Hint</summary>
#
# Express the z-score through $t$. `special.stdtr(df, t)` is the distribution function of $t$.
#
# </details>


# %% tags=["exercise"]
def false_alarms(n):
    return ...


# %% tags=["solution"]
def false_alarms(n):
    return 2 * special.stdtr(n - 1, -1.96 / np.sqrt(1 + 1 / n))


# %% tags=["check"]
x, *c = np.random.default_rng(seed).normal(size=(7, 300_000))
z = [(x - np.mean(c[:n], axis=0)) / np.std(c[:n], axis=0, ddof=1) for n in (3, 6)]
chapter.check([false_alarms(3), false_alarms(6)], np.mean(np.abs(z) > 1.96, axis=1), tolerance=0.03)

# %% [markdown]
# **Exercise 2 (implement).** Turn p-values into Benjamini and Hochberg's q-values. The $i$-th
# smallest of $m$ becomes $p\,m / i$, and then no q-value may exceed that of a larger p.
#
# <details><summary>Hint</summary>
#
# Sort from the largest down, and use `np.minimum.accumulate`. Then undo the sorting.
#
# </details>


# %% tags=["exercise"]
def q_values(p):
    return ...


# %% tags=["solution"]
def q_values(p):
    down = np.argsort(-p)
    q = np.minimum.accumulate(p[down] * len(p) / np.arange(len(p), 0, -1))
    return q[np.argsort(down)]


# %% tags=["check"]
p = np.random.default_rng(seed).random(30) ** 3
chapter.check(q_values(p), spatial.benjamini_hochberg(p))

# %% [markdown]
# **Exercise 3 (explore).** How many animals does a study need? Simulate two, three and six animals
# in each group, and count the cell types that differ at $q < 0.05$ in early disease. Ten were
# planted, and the others' shares fall a little to make room.

# %% tags=["solution"]
for n in (2, 3, 6):
    study = simulate_cohort(["control", "early"] * n, 5000, markers=False, random_state=seed)
    n_found = (spatial.compare_abundance(study)["q_value"] < 0.05).sum()
    print(f"Simulated, {n} animals in each group: {n_found} cell types are found.")

# %% [markdown]
# ## References
#
# - Goltsev et al. (2018). Deep profiling of mouse splenic architecture with CODEX multiplexed
#   imaging. *Cell* 174, 968–981.
#   [doi:10.1016/j.cell.2018.07.010](https://doi.org/10.1016/j.cell.2018.07.010)
# - Crawford and Howell (1998). Comparing an individual's test score against norms derived from
#   small samples. *The Clinical Neuropsychologist* 12, 482–486.
#   [doi:10.1076/clin.12.4.482.7241](https://doi.org/10.1076/clin.12.4.482.7241)
# - Damond et al., *Cell Metabolism* 2019, for the islets. The table comes from
#   [SydneyBioX/spicyR](https://github.com/SydneyBioX/spicyR).
