# ---
# jupyter:
#   cisi:
#     quick: {n_fields: 4, n_steps: 25, n_trials: 80, other_channels: []}
# ---

# %% [markdown]
# # Decoding images

# %% tags=["parameters"]
n_fields = 32  # of the 58 breast fields; only these are downloaded
n_channels = 6
other_channels = [5, 8]  # further panels, for the curve of accuracy
n_trials = 3000  # barcode matrices that each search tries
n_steps = 1200  # training steps; the package's default is 12,000
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.colors import to_rgb
from scipy.ndimage import gaussian_filter
from skimage.filters import gaussian as soften  # for pictures only

from cisi_helpers import datasets, plots, sensing
from cisi_helpers.book import chapter
from cisi_helpers.datasets.real.downloads import BREAST_CREDIT
from cisi_helpers.errors import DataUnavailableError

wanted = "CD3 CD4 CD8 CD20 CD68 CD14 CD11c HLADRDPDQ Tryptase CD31 SMA CK5 PanKRT FOXP3 Ki67 FAP"
try:
    fields = datasets.breast_fields(
        ["HH3", *wanted.split()], datasets.breast_field_names()[:n_fields]
    )
    basis = "Composites simulated from real images of held-out patients"
    note = "Measured: MIBI images of breast tissue. The composites are simulated from them"
    chapter.data_note(note, BREAST_CREDIT)
except DataUnavailableError:
    fields = datasets.simulate_fields(min(n_fields, 12), random_state=seed)
    basis = "Simulated tissue and composites"
    chapter.data_note("Simulated: images of a tissue, and their composites", in_place_of="dcis")

# %% [markdown]
# **Time:** about 45 minutes. **You will learn to**
#
# - say why a pixel is easier to unmix than a cell;
# - simulate composites from ordinary images, ion by ion;
# - divide a channel's ions among its proteins, and let a network say how;
# - find the three ways in which a decoded picture can mislead.
#
# ## A pixel holds fewer proteins
#
# The CISI-IMC paper averages each [channel](../book/glossary.md#channel) over a cell and then
# decodes. That mean mixes the nucleus with the membrane and a rim of neighbours, and the lab never
# sees its proteins as pictures. Here we decode first.
#
# An image is a mapping from names to arrays of ion counts, with pixels of about 1 µm. `HH3`, a
# histone, shows the nuclei and keeps a channel to itself. Every fourth patient is held out.

# %%
proteins = [name for name in fields[0].image if name != "HH3"]
held_out = sorted({field.subject for field in fields})[::4]
training = [field.image for field in fields if field.subject not in held_out]
unseen = [field.image for field in fields if field.subject in held_out]
print(f"{len(proteins)} proteins; {len(training)} training fields and {len(unseen)} held out")

# %% [markdown]
# Antibodies that share channels must be about equally bright. We
# [titrate](../book/glossary.md#titration) the bright ones down to five ions in a pixel that has
# any. A diluted antibody leaves each of its ions with a fixed chance, which is a binomial draw.

# %%
rng = np.random.default_rng(seed)
for name in proteins:
    level = np.concatenate([image[name][image[name] > 0] for image in training]).mean()
    for image in training + unseen:
        image[name] = rng.binomial(image[name], min(1, 5 / level)).astype(np.uint16)

# %% [markdown]
# These fields have no cell masks, so we let a square of 8 × 8 pixels stand for a cell. This
# function turns images into a table of squares of any size.


# %%
def squares(images, names=proteins, side=8):
    def means(plane):
        return plane.reshape(-1, side, plane.shape[1] // side, side).mean(axis=(1, 3)).ravel()

    return pd.DataFrame({n: np.concatenate([means(i[n]) for i in images]) for n in names})


# %% [markdown]
# How many proteins does a square hold, if it holds any? And what share of the ions belongs to
# others than their square's main protein?

# %%
mixed = {}
for side in (1, 2, 4, 8, 16):
    table = squares(training[:8], side=side)
    present, others = (table > 0).sum(axis=1), 1 - table.max(axis=1).sum() / table.sum().sum()
    mixed[side] = {"proteins": present[present > 0].mean(), "share of other ions": others}
pd.DataFrame(mixed).rename_axis(columns="side in pixels").round(2)

# %% [markdown]
# A pixel is [sparser](../book/glossary.md#sparse) than a cell, and sparsity is what compressed
# sensing lives on. Pixels have a second advantage: their neighbours. A protein in a nucleus, a ring
# or a fibre can be told by its shape. The price is noise, for a pixel has only a few ions.
#
# ## Mixing ion by ion
#
# An antibody with two isotopes sends each of its ions to one of two channels. So we can simulate
# the [composites](../book/glossary.md#composite) of a real image by a multinomial draw in each
# pixel. Splitting a Poisson count at random gives independent Poisson counts, so these composites
# are as noisy as measured ones would be. They still lack whatever real conjugates do to each other.
#
# The [barcodes](../book/glossary.md#barcode) are designed for pixels. The search lets proteins
# share channels if they lie in different places or look different. It may also split an antibody
# two to one, because with equal shares the barcodes AB and CD together look just like AC and BD.


# %%
def design(n_channels):
    most = 2 if sensing.count_barcodes(n_channels) >= len(proteins) else 3
    options = {"max_per_protein": most, "n_trials": n_trials, "random_state": seed}
    return sensing.design_barcodes(training, n_channels, context=["HH3"], **options)


barcodes = design(n_channels)
ions = sum(rng.multinomial(unseen[0][name], barcodes[name]) for name in proteins)

# %% [markdown]
# `costain_image` does the same, and adds the faults of a slide. Ours has
# [conjugate errors](../book/glossary.md#conjugate-error) of about 20%, which no decoder is told.


# %%
def stain(images, barcodes, slide="conjugate error"):
    return [sensing.costain_image(image, barcodes, slide, seed)[1] for image in images]


(ideal,), composites = stain(unseen[:1], barcodes, "shot noise"), stain(unseen, barcodes)
totals = [ideal[channel].sum() for channel in barcodes.index]
print("The package agrees with our draw:", np.allclose(totals, ions.sum(axis=(0, 1)), rtol=0.05))

# %% [markdown]
# ## The lasso, pixel by pixel
#
# The baseline is the paper's method on pixels. We smooth by one pixel to calm the noise, learn a
# [dictionary](../book/glossary.md#dictionary) from training pixels, and solve the
# [lasso](../book/glossary.md#lasso) in each. Every decoder is scored by Pearson's r over the
# squares of the held-out patients.


# %%
def smooth(image, names):
    return pd.DataFrame({n: gaussian_filter(np.float32(image[n]), 1).ravel() for n in names})


def score(decoded):
    return sensing.protein_correlations(squares(unseen), squares(decoded))


# %%
sample = pd.concat([smooth(image, proteins)[::199] for image in training])
dictionary = sensing.SMAF(random_state=seed).fit(sample[sample.sum(axis=1) > 1]).dictionary_


def by_lasso(image, barcodes):
    table = sensing.LassoDecoder(barcodes, dictionary).predict(smooth(image, barcodes.index))
    return {name: table[name].to_numpy().reshape(image["HH3"].shape) for name in proteins}


# %% [markdown]
# ## Dividing the ions
#
# Suppose that protein $p$ lays a claim $w_p$ to a pixel. It then expects $A_{cp} w_p$ ions in
# channel $c$, and a fair division gives it that share of the $y_c$ ions counted there:
#
# $$x_p = \sum_c y_c\, \frac{A_{cp}\, w_p}{\sum_q A_{cq}\, w_q}.$$
#
# The result is never negative, adds up to what was counted, and is zero where a protein's channels
# are dark. All that is left to learn are the claims. `ImageDecoder` gets them from a small
# [U-Net](../book/glossary.md#u-net), which sees the channels and the nuclei for about a cell's
# width around each pixel. It trains on crops of the ordinary images, mixed anew at every step on
# slides with random faults. It needs no masks.


# %%
def fit(barcodes):
    decoder = sensing.ImageDecoder(barcodes, ["HH3"], n_steps=n_steps, random_state=seed)
    return decoder.fit(training)


decoder = fit(barcodes)
decoded = [decoder.predict(image) for image in composites]

# %% [markdown]
# Here is the held-out field in which six landmark proteins are most evenly present. First, all that
# the instrument would record.

# %%
shown = {"PanKRT": "#2f6bff", "SMA": "#e03030", "CD3": "#20d040", "CD68": "#d040e0"}
shown |= {"CD31": "#00d8e0", "Ki67": "#ffe000"}
amounts = pd.DataFrame([{name: image[name].sum() for name in shown} for image in unseen])
best = np.log1p(amounts).sum(axis=1).idxmax()

# %% tags=["hide-input"]
channels = {name: soften(composites[best][name], 1) for name in barcodes.index}
title = f"{n_channels} composite channels hold {len(proteins)} proteins"
plots.image_panels(channels, title, pixel_size=1, columns=3)
plots.footnote(basis)
plt.show()

# %% [markdown]
# And then what the decoder makes of them, beside the truth. Each protein has one colour and one
# scale in both pictures.


# %% tags=["hide-input"]
def painted(image, colours, like):
    """Proteins in colours, each as bright as the top of its range in the image ``like``."""
    layers = []
    for name, colour in colours.items():
        plane, true = (soften(np.float32(i[name]), 0.8) for i in (image, like))
        top = np.quantile(true[true > 0.1 * true.max()], 0.8) if true.any() else 1
        layers.append((plane / top).clip(0, 1)[..., None] * to_rgb(colour))
    return np.sum(layers, axis=0).clip(0, 1)


rainbow = dict(zip(barcodes.index, sns.color_palette("hls", n_channels), strict=True))
pictures = {
    f"{n_channels} composite channels": 0.8 * painted(composites[best], rainbow, composites[best]),
    "Decoded": painted(decoded[best], shown, unseen[best]),
    "Truth": painted(unseen[best], shown, unseen[best]),
}
title = f"Six of {len(proteins)} proteins, decoded from {n_channels} channels"
plots.image_panels(pictures, title, pixel_size=1)
key = "PanKRT blue, SMA red, CD3 green, CD68 magenta, CD31 cyan, Ki67 yellow"
plots.footnote(f"{key}. {basis}")
plt.show()

# %% [markdown]
# ## How few channels will do
#
# We design and train again for other numbers of channels. With few of them, some antibodies need
# three isotopes to get a barcode of their own.

# %%
scores = {("U-Net", n_channels): score(decoded)}
scores["Lasso", n_channels] = score([by_lasso(image, barcodes) for image in composites])
for count in other_channels:
    other = design(count)
    network, slides = fit(other), stain(unseen, other)
    scores["U-Net", count] = score([network.predict(image) for image in slides])
    scores["Lasso", count] = score([by_lasso(image, other) for image in slides])
scores = pd.concat(scores, names=["Decoder", "Channels", "Protein"])
ours = scores["U-Net"][n_channels]

# %% tags=["hide-input"]
_, ax = plots.subplots("The network needs fewer channels than the lasso")
style = {"x": "Channels", "y": "r", "hue": "Decoder", "ax": ax}
style["palette"] = {"U-Net": plots.OURS, "Lasso": plots.PAPER}
sns.stripplot(scores.reset_index(), **style, size=3.5, alpha=0.5, jitter=False, legend=False)
sns.pointplot(scores.reset_index(), **style, errorbar=None, linewidth=1.5)
ax.set(ylabel="r of each protein, and the mean", ylim=(0, 1.02))
plots.footnote(basis)
plt.show()

# %% [markdown]
# One rare protein can move the mean more than a channel does, and a third isotope can make up for
# a channel. This training is short, and uses about half of the fields.
# [Speed and accuracy](../book/benchmarks.md) has the figures for the default settings, on real
# cell outlines, and for dense spleen.
#
# ## Where it fails
#
# **Rare proteins.** A rare protein gives the network few examples. And if a common protein in its
# channel loses one ion in a hundred to it, that can outweigh all of its own.

# %%
abundance = squares(training).mean()
rare, common = (ours[names].median() for names in np.array_split(abundance.sort_values().index, 2))

# %% tags=["hide-input"]
_, ax = plots.subplots("The error of each protein, against how much of it there is")
ax.scatter(abundance, 1 - ours, color=plots.OURS, s=16)
named = {*ours.nsmallest(4).index, abundance.idxmax(), abundance.idxmin()}
for k, name in enumerate(sorted(named, key=abundance.get)):
    offset = (4, -10 if k % 2 else 3)
    ax.annotate(name, (abundance[name], 1 - ours[name]), offset, textcoords="offset points")
ax.set(xscale="log", yscale="log", xlabel="Mean ions per pixel", ylabel="1 − r")
plots.footnote(basis)
plt.show()

# %% [markdown]
# **Proteins in the same place.** Barcodes overlap, so two proteins in one pixel can look like two
# others. We sort the pixels by how many proteins they really hold, and count the share of ions that
# went to a wrong one. The slide is ideal here, so that nothing else is to blame.

# %%
true, found = squares(unseen[:1], side=1), squares([decoder.predict(ideal)], side=1)
crowding = (true > 0).sum(axis=1).clip(upper=4)[true.sum(axis=1) >= 5]
wrong = (found - true).clip(lower=0).sum(axis=1)
misplaced = wrong.groupby(crowding).sum() / found.sum(axis=1).groupby(crowding).sum()

# %% tags=["hide-input"]
_, ax = plots.subplots("Ions that go to a wrong protein, by how crowded the pixel is", height=2.6)
ax.bar(
    [f"{n:.0f}" if n < 4 else "4 or more" for n in misplaced.index],
    100 * misplaced,
    color=plots.OURS,
)
ax.set(xlabel="Proteins in the pixel", ylabel="Misplaced ions (%)")
plots.footnote(basis)
plt.show()

# %% [markdown]
# A decoded picture is therefore weak evidence that two proteins meet in one pixel. If that is the
# question, give one of them a channel to itself.
#
# **Invented structures.** A network that has learnt where a protein usually lies might paint it
# there on a slide that has none. To discourage this, training now and then drops a protein or
# pastes it in from elsewhere. We remove each protein in turn, and count the squares that still pass
# its [gate](../book/glossary.md#gate): a third of the way up to its bright squares in training.

# %%
gates, invented, ghosts = squares(training).quantile(0.995) / 3, {}, {}
for name in proteins:
    without = [image | {name: 0 * image[name]} for image in (unseen[best], *unseen[:2])]
    results = [decoder.predict(image) for image in stain(without, barcodes)]
    invented[name] = (squares(results, [name])[name] > max(gates[name], 0.1)).mean()
    ghosts[name] = {name: results[0][name]}
invented = pd.Series(invented)

# %% tags=["hide-input"]
worst, white = invented[list(shown)].idxmax(), "white"
pictures = {
    "Truth": painted(unseen[best], {worst: white}, unseen[best]),
    "Decoded": painted(decoded[best], {worst: white}, unseen[best]),
    "Decoded after its removal": painted(ghosts[worst], {worst: white}, unseen[best]),
}
plots.image_panels(pictures, "The landmark that leaves most behind", pixel_size=1)
plots.footnote(f"{worst}. {basis}")
plt.show()

# %% [markdown]
# What is left comes from other proteins in the same channels, so it has their shapes and looks like
# tissue. Before you trust a faint structure, look for it in the composites.
#
# ## What we found
#
# The CISI-IMC paper decodes no images, so these claims are our own.

# %% tags=["drift"]
chapter.compare("18_decoding_images", globals())

# %% [markdown]
# ## Takeaways
#
# - A pixel holds fewer proteins than a cell, and its neighbours show shapes. Decode first, and
#   measure cells afterwards.
# - Ordinary images are enough to train on, since ions can be sent to channels at random.
# - The network only divides the ions that were counted. It can misplace them, and does so most for
#   rare proteins and in crowded pixels.
# - `cisi design IMAGES` and `cisi decode IMAGES` do this on
#   [your files](../book/reference/decoding.md). No figure here comes from measured composites, so
#   co-stain a slide first.
#
# ## Exercises
#
# **Exercise 1 (derive).** A pixel's count of one protein is Poisson with mean $\lambda$, and each
# ion goes to the first of two channels with chance $a$. Derive the variance of each channel's
# count, and that of their difference.
#
# <details><summary>Hint</summary>
#
# Write $P(j, k)$ as the chance of $j + k$ ions times a binomial chance, and see whether it factors.
#
# </details>


# %% tags=["exercise"]
def variances(mean, a):
    return ...


# %% tags=["solution"]
def variances(mean, a):
    return [a * mean, (1 - a) * mean, mean]


# %% tags=["check"]
first, second = rng.multinomial(rng.poisson(4, 1_000_000), [0.3, 0.7]).T
chapter.check(variances(4, 0.3), np.var([first, second, first - second], axis=1), tolerance=0.03)

# %% [markdown]
# **Exercise 2 (implement).** Write the division of ions for one pixel. Feeding its result back in
# as the claims is the Richardson-Lucy iteration, which climbs the Poisson likelihood.
#
# <details><summary>Hint</summary>
#
# `mixing @ claims` is what each channel expects. Divide the counts by it, and send those ratios
# back through `mixing.T`.
#
# </details>


# %% tags=["exercise"]
def divide(claims, counts, mixing):
    return ...


# %% tags=["solution"]
def divide(claims, counts, mixing):
    return claims * (mixing.T @ (counts / (mixing @ claims)))


# %% tags=["check"]
mixing, claims, counts = np.array([[1, 0.5, 0], [0, 0.5, 1]]), np.array([1.0, 4, 2]), [9, 4]
shares = [rng.multinomial(10**6, row / row.sum()) / 10**6 for row in mixing * claims]
chapter.check(divide(claims, np.array(counts), mixing), counts @ np.array(shares), tolerance=0.01)

# %% [markdown]
# **Exercise 3 (explore).** How much does the network owe to the shapes and to the nuclei? Shuffle
# the pixels of each composite, decode, and put them back in their places.

# %% tags=["solution", "drift"]
shape = unseen[0]["HH3"].shape
order, restored = rng.permutation(np.prod(shape)), []
for image in composites:
    result = decoder.predict({n: plane.ravel()[order].reshape(shape) for n, plane in image.items()})
    restored.append({n: x.ravel()[order.argsort()].reshape(shape) for n, x in result.items()})
print("Shuffled pixels decode worse:", score(restored).mean() < ours.mean())

# %% [markdown]
# ## References
#
# - Risom et al. (2022). Transition to invasive breast cancer is associated with progressive changes
#   in the structure and composition of tumor stroma. *Cell* 185, 299–310.
# - Ben-Uri et al. (2025). High-dimensional imaging using combinatorial channel multiplexing and
#   deep learning. *Nature Biotechnology*. Their CombPlex decodes 22 proteins from 5 channels on a
#   GPU. We have neither its images nor its scores, and make no comparison.
# - Ronneberger, Fischer and Brox (2015). U-Net: convolutional networks for biomedical image
#   segmentation. *MICCAI*.
