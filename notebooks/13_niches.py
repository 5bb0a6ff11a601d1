# ---
# jupyter:
#   cisi:
#     quick: {data: two-spleens, n_shifts: 19}
# ---

# %% [markdown]
# # i-niches

# %% tags=["parameters"]
data = "four-spleens"  # "nine-spleens", another name from the catalog, or your own cell table
n_niches = None  # None takes one for each thousand cells, from 5 to 100
index_types = None  # the cell types whose markers are followed; None takes the two commonest
n_shifts = 99
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from anndata import AnnData
from scipy.spatial import KDTree
from sklearn.metrics import normalized_mutual_info_score
from sklearn.preprocessing import minmax_scale

from cisi_helpers import plots, spatial
from cisi_helpers.book import chapter
from cisi_helpers.names import match_names
from cisi_helpers.spatial import obs_columns
from cisi_helpers.spatial.niches import default_niches

cells = chapter.load_tissue(data)
is_spleen, census = chapter.is_spleen(cells), cells.obs["cell_type"].value_counts()
origin = "simulated" if "simulated" in cells.uns["data"] else "measured"
basis = f"{cells.n_obs:,} {origin} cells in {cells.obs['image'].nunique()} images"

# %% [markdown]
# **Time:** about 45 minutes. **You will learn to**
#
# - describe a cell by its neighbours, and cluster the descriptions into niches;
# - map niches onto anatomy;
# - measure what a niche explains of a cell's markers beyond its type;
# - test that against a null that respects space.
#
# ## A cell's ring
#
# [Who touches whom](12_contacts.ipynb) counted pairs, and explains the names of the spleen's cell
# types. But a cell meets all its neighbours at once. Call it the **index cell**, and its neighbours
# in the [contact graph](../book/glossary.md#contact-graph) its **ring**. The ring of cell $i$, with
# $d_i$ neighbours, is described by the share of each type $t$:
#
# $$
# r_{it} = \frac{1}{d_i} \sum_{j \sim i} [\,\text{cell } j \text{ has type } t\,].
# $$
#
# The index cell is left out, so cells of any type can have the same ring. For all cells at once,
# the sum is one product: the graph's matrix of zeros and ones, times a table with a one in each
# cell's type. A stray cell without neighbours has no ring.

# %%
spatial.contact_graph(cells)
graph, is_type = cells.obsp["spatial_connectivities"], pd.get_dummies(cells.obs["cell_type"])
degree = graph.getnnz(axis=1)
neighbours = (graph @ is_type.to_numpy(np.float32))[degree > 0]
rings = neighbours / degree[degree > 0, None]
pd.DataFrame(rings[:4], columns=list(is_type))[census.index[:5]].round(2)

# %% [markdown]
# ## From rings to niches
#
# [k-means](../book/glossary.md#k-means) looks for the $K$ centres $c_k$ that make
# $\sum_i \min_k \lVert r_i - c_k \rVert^2$ small. Lloyd's algorithm takes turns: give each ring to
# its nearest centre, then move each centre to the mean of its rings. Neither step can raise the
# sum.


# %%
def nearest(rings, centres):
    # |r - c|² = |r|² - 2 r·c + |c|², and |r|² is the same for every centre.
    return ((centres**2).sum(axis=1) - 2 * rings @ centres.T).argmin(axis=1)


def k_means(rings, centres, n_rounds=20):
    for _ in range(n_rounds):
        centres = pd.DataFrame(rings).groupby(nearest(rings, centres)).mean().to_numpy()
    return centres


# %% [markdown]
# Each cluster is an indexed niche, or [i-niche](../book/glossary.md#i-niche). The paper takes
# $K = 100$. Rings vary smoothly, so there is no true $K$: it sets a resolution. We take a niche for
# each thousand cells, up to the paper's 100, and cluster all images together, so that a niche means
# the same in each.
#
# Lloyd's algorithm only finds the best centres near its start. We start as k-means++ does: draw the
# centres one by one, and prefer rings that are far from all those drawn so far.

# %%
n_niches = n_niches or default_niches(cells.n_obs)
rng = np.random.default_rng(seed)
sample = rng.choice(rings, 10_000)
start, gap = [], np.full(len(sample), 2.0)  # no two rings are further apart
while len(start) < n_niches and gap.any():
    start.append(sample[rng.choice(len(sample), p=gap / gap.sum())])
    gap = np.minimum(gap, ((sample - start[-1]) ** 2).sum(axis=1))
centres = k_means(sample, np.array(start))

# %% [markdown]
# `find_niches` does the same with scikit-learn, on more cells. Two runs of k-means never agree
# niche for niche, so we compare how much of the rings' variance their centres keep.

# %% tags=["drift"]
composition = spatial.find_niches(cells, n_niches, random_state=seed)
drawn = rng.choice(rings, 20_000)
kept = {
    name: 1 - ((drawn - c[nearest(drawn, c)]) ** 2).sum(axis=1).mean() / drawn.var(axis=0).sum()
    for name, c in {"Written out": centres, "find_niches": composition.to_numpy()}.items()
}
pd.Series(kept).round(2).to_frame("Share of the variance kept")

# %% [markdown]
# Each column below is one niche's centre. We count a type as a main one if it fills a tenth of the
# ring.

# %% tags=["hide-input"]
n_main = (composition >= 0.1).sum(axis=1)
main_types = composition.max().reindex(census.index).loc[lambda share: share >= 0.1].index[:24]
title = f"{(n_main <= 3).mean():.0%} of the {len(composition)} niches have at most three main types"
plots.heatmap(composition[main_types].T, title, label="Share of the ring")
plots.footnote(basis)
chapter.show(composition[main_types])

# %% [markdown]
# ## Niches on the map
#
# The clustering never saw a coordinate, and yet its niches have addresses. In the spleen, rings of
# B cells alone fill the follicles, while rings that add a macrophage of the
# [marginal zone](../book/glossary.md#marginal-zone) outline them. So neighbours separate follicular
# from marginal zone B cells, which markers alone do poorly.

# %%
main = census.index[0]
partner = "marginal zone mphs" if is_spleen else census.index[1]
chosen = {
    f"richest in {main}": composition[main].idxmax(),
    f"{main} with {partner}": (composition[main] * composition[partner]).idxmax(),
}
examples = [images[0] for images in spatial.images_by_condition(cells).values()][:2]

# %% tags=["hide-input"]
legend = {niche: f"niche {niche}: {meaning}" for meaning, niche in chosen.items()}
first, *second = legend.values()
paint = cells.obs["niche"].astype(object).map(legend)
title = f"Two niches, and where their index cells lie ({origin})"
plots.tissue_map(cells, paint, title, images=examples, only=[first], dots=second)
plt.show()

# %% [markdown]
# Where [compartments](../book/glossary.md#compartment) have been annotated, we can ask how each
# niche is spread over them. A niche that keeps to one compartment can stand for it in tissue that
# nobody has annotated.

# %%
is_annotated = "compartment" in cells.obs and cells.obs["compartment"].notna().any()
if not is_annotated:
    cells.obs["compartment"] = spatial.infer_compartments(cells, random_state=seed)
    print("No compartments are annotated, so four zones were inferred from the cell types.")
    print("Niches come from the same types, so some agreement is built in.")
homes = spatial.niche_compartments(cells, min_cells=min(20, cells.n_obs // 200))
purity = homes.max(axis=1)

# %% tags=["hide-input"]
colours = plots.category_colours(homes.columns)
title = f"{(purity > 0.5).sum()} of {len(homes)} niches lie mostly in one compartment"
figure, ax = plots.subplots(f"{title}, and {(purity > 0.9).sum()} by over 90%")
order = pd.DataFrame({"home": homes.idxmax(axis=1), "mixed": -purity}).sort_values(
    ["home", "mixed"]
)
stack = homes.loc[[*order.index, order.index[-1]]].T  # the last step needs an end
ax.stackplot(range(len(homes) + 1), stack, labels=stack.index, colors=colours.values(), step="post")
ax.margins(0)
ax.set(xticks=[], xlabel="Niches, by their main compartment", ylabel="Share of the niche's cells")
ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
plots.footnote(f"{cells.obs['compartment'].count():,} {origin} cells with a compartment")
chapter.show(homes)

# %% [markdown]
# ## Markers by niche
#
# Staining differs between slides, so we stay within one [subject](../book/glossary.md#subject), the
# first that has markers.

# %%
subject, has_markers = obs_columns.samples(cells), np.isfinite(cells.X).any(axis=1)
animal = subject[has_markers.argmax()]
stained = cells[subject == animal].copy()
if index_types is None:
    index_types = stained.obs["cell_type"].value_counts().index[:2]
if not has_markers.any():
    print("These cells have no markers, so the sections on markers are empty.")

# %% [markdown]
# Take the cells of one type, and average each marker over the cells in each niche. Colours are
# standard deviations (SD) from the type's own mean; niches with under 20 such cells get no colour.

# %%
levels = {}
for name in match_names(index_types, census.index, "the cell types") if has_markers.any() else []:
    own = stained[stained.obs["cell_type"] == name].to_df()
    means = spatial.markers_by_niche(stained, name).reindex(composition.index)
    levels[name] = (means - own.mean()) / own.std()

# %% tags=["hide-input"]
of_the_paper = ["B220", "CD19", "CD2135", "CD35", "CD79b", "CD27", "CD90", "CD5", "TCR", "CD4"]
for name, level in levels.items():
    varying = of_the_paper if is_spleen else level.std().nlargest(12).dropna().index
    if len(varying):
        look = {"label": "SD from the type's mean", "diverging": True, "limits": (-1.5, 1.5)}
        shown = level[varying].dropna(how="all")
        drawn = shown if 2 * len(shown) < len(level) else level[varying]
        plots.heatmap(drawn.T, f"Markers of {plots.shorten(name)} by niche", **look)
        plots.footnote(f"{plots.shorten(animal)}, {origin}")
        chapter.show(shown)

# %% [markdown]
# Read such a figure with care. A marker that belongs to the *neighbours* may be
# [spillover](../book/glossary.md#spillover) across a cell border. The convincing cases are the
# index cell's own markers, such as B220 and CD79b on B cells. Each point below is one niche.

# %% tags=["hide-input"]
for name, level in list(levels.items())[:1]:
    two = ["B220", "CD79b"] if is_spleen else list(level.std().nlargest(2).index)
    points = level[two].add_suffix(" (SD from the type's mean)")
    points = points.assign(Compartment=homes.idxmax(axis=1)).dropna()
    if len(two) == 2 and len(points):
        figure, ax = plots.subplots(f"{plots.shorten(name)}: one type, {len(points)} niches")
        x, y, _ = points
        sns.scatterplot(points, x=x, y=y, hue="Compartment", palette=colours, ax=ax)
        plots.footnote(f"{plots.shorten(animal)}, {origin}")
        chapter.show(points)

# %% [markdown]
# ## What does niche add to cell type?
#
# Fit each marker twice, by cell type alone and by cell type and niche. With $S_0$ and $S_1$ the two
# sums of squared residuals, the [partial R²](../book/glossary.md#partial-r2), $1 - S_1/S_0$, is the
# share of the variation within types that niche explains.
#
# The paper judges this with an F-test, which takes the cells to be independent. They are not:
# neighbours share their staining, their focus and part of their ring. Our
# [null model](../book/glossary.md#null-model) keeps that. It slides the niche map as a block onto
# other cells of the same image, and fits again.

# %%
effects = pd.DataFrame()
if levels:
    effects = spatial.niche_effects(cells, n_shifts=n_shifts, random_state=seed)

# %% tags=["hide-input"]
if len(effects):
    summary = 100 * effects.groupby("marker")[["partial_r2", "null_r2"]].mean()
    summary = summary.set_axis(["True niches", "Moved niches"], axis=1).nlargest(40, "True niches")
    least, most = summary["True niches"].agg(["min", "max"])
    figure, ax = plots.subplots(f"Niche explains {least:.1f}% to {most:.1f}% beyond cell type")
    bars = summary.reset_index().melt("marker", var_name="Fit", value_name="Partial R² (%)")
    sns.barplot(bars, x="marker", y="Partial R² (%)", hue="Fit", ax=ax).set(xlabel="")
    plots.footnote(f"Mean of {effects['subject'].nunique()} {origin} subjects")
    chapter.show(summary, 1)
    chapter.say(
        f"Of {len(effects):,} tests, one for each marker and subject, "
        f"{(effects['p_value'] <= 0.05).sum():,} beat the moved niches at p ≤ 0.05."
    )

# %% [markdown]
# Is the caution needed? Take one subject's markers, less the mean of each cell's type, and give
# that picture a quarter turn. The values that the cells now get are as patchy as before, and have
# nothing to do with their niches. Every finding is a false alarm.

# %%
false_alarms = pd.Series({"p_uncalibrated": np.nan, "p_value": np.nan})
if len(effects):
    x, y = minmax_scale(np.asarray(stained.obsm["spatial"])[:, :2]).T
    source = KDTree(np.c_[y, 1 - x]).query(np.c_[x, y])[1]
    by_type = stained.to_df().groupby(stained.obs["cell_type"], observed=True)
    turned = stained.copy()
    turned.X = (stained.to_df() - by_type.transform("mean")).to_numpy()[source]
    fake = spatial.niche_effects(turned, n_shifts=n_shifts, random_state=seed)
    false_alarms = (fake[false_alarms.index] <= 0.05).mean()
    print("Markers with p ≤ 0.05: {:.0%} by the F-test, {:.0%} by sliding".format(*false_alarms))

# %% [markdown]
# ## Beside the paper
#
# A level counts as higher or lower if it differs by a tenth from that in the median niche. Two
# claims of Fig. 4d hold only on another baseline, which we chose after seeing the results: CD19 is
# compared with macrophage niches, and CD4 has its background subtracted.

# %%
chapter.compare("13_niches", globals(), cells)

# %% [markdown]
# ## Takeaways
#
# - An i-niche is a cluster of ring compositions. It describes a cell's surroundings and says
#   nothing of the cell itself.
# - Six neighbours are often enough to tell which compartment a cell is in.
# - With many cells nearly every effect is significant. Give its size, as partial $R^2$ in each
#   animal, beside a spatial null.
# - A link between niche and marker does not say which causes which.
#
# ## Exercises
#
# **Exercise 1 (derive).** Rings differ even in tissue without any structure. If each of $d$
# neighbours is of type $t$ with probability $p_t$, independently, what is the expected squared
# distance $\lVert r - p \rVert^2$ of a ring from the mean? k-means will cut that noise into niches
# too.
#
# <details><summary>Hint</summary>
#
# The number of neighbours of one type is binomial. Add up the variances of the shares.
#
# </details>


# %% tags=["exercise"]
def ring_variance(p, d):
    return ...


# %% tags=["solution"]
def ring_variance(p, d):
    # Each share has the variance p (1 - p) / d, and the p add up to 1.
    return (1 - (p**2).sum()) / d


# %% tags=["check"]
p = np.array([0.5, 0.3, 0.15, 0.05])
simulated = [(rng.multinomial(d, p, 100_000) / d).var(axis=0).sum() for d in (3, 6, 18)]
chapter.check([ring_variance(p, d) for d in (3, 6, 18)], simulated, tolerance=0.03)

# %% [markdown]
# **Exercise 2 (implement).** Write the partial $R^2$ of one marker, from a table `obs` with the
# columns `cell_type` and `niche`. The check makes up a marker that rises with the cell's number of
# neighbours.
#
# <details><summary>Hint</summary>
#
# `pd.get_dummies` makes each design matrix, and `np.linalg.lstsq` fits it.
#
# </details>


# %% tags=["exercise"]
def partial_r2(marker, obs):
    return ...


# %% tags=["solution"]
def partial_r2(marker, obs):
    sums = []
    for factors in (["cell_type"], ["cell_type", "niche"]):
        design = pd.get_dummies(obs[factors]).to_numpy(float)
        sums.append(((marker - design @ np.linalg.lstsq(design, marker)[0]) ** 2).sum())
    return 1 - sums[1] / sums[0]


# %% tags=["check"]
rows = np.flatnonzero((subject == animal) & (degree > 0))[:2000]
marker = degree[rows] + rng.normal(size=len(rows))
made_up = AnnData(marker[:, None], cells.obs.iloc[rows], obsm=dict(cells[rows].obsm))
by_package = spatial.niche_effects(made_up, n_shifts=1)["partial_r2"].iloc[0]
chapter.check(partial_r2(marker, made_up.obs), by_package)

# %% [markdown]
# **Exercise 3 (explore).** Find the niches of one patch with two seeds. How far do they agree?

# %% tags=["solution", "drift"]
again, runs = spatial.cells_around(stained, stained.n_obs // 2, 20_000), []
for other_seed in (seed + 1, seed + 2):
    spatial.find_niches(again, n_niches, random_state=other_seed)
    runs.append(again.obs["niche"].cat.codes)
chapter.say(
    f"The normalised mutual information is {normalized_mutual_info_score(*runs):.2f}, where 1 "
    "means the same clusters. Name a niche by its composition, as its number follows the seed."
)

# %% [markdown]
# ## References
#
# - Goltsev et al. (2018). Deep profiling of mouse splenic architecture with CODEX multiplexed
#   imaging. *Cell* 174, 968–981.
#   [doi:10.1016/j.cell.2018.07.010](https://doi.org/10.1016/j.cell.2018.07.010)
