"""The image decoder, its simulated composites, and barcodes for pixels."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from cisi_helpers.datasets import breast_fields, simulate_fields, spleen_fields
from cisi_helpers.errors import InputError
from cisi_helpers.sensing import (
    FitCheck,
    ImageDecoder,
    Slide,
    costain_image,
    design_barcodes,
    score_images,
)
from cisi_helpers.sensing.neural import pixels
from cisi_helpers.sensing.neural.image_decoder import audition
from cisi_helpers.sensing.scores import pearson

PROTEINS = ["CD3", "CD68", "PanKRT", "SMA", "CD31", "Ki67"]
SHARES = [[1, 1, 0, 0, 0, 0], [1, 0, 1, 1, 0, 0], [0, 1, 1, 0, 1, 0], [0, 0, 0, 0, 0, 1]]
BARCODES = pd.DataFrame(SHARES, list("ABCD"), PROTEINS) / np.sum(SHARES, axis=0)
*TRAINING, UNSEEN = (
    {name: field.image[name] for name in [*PROTEINS, "HH3"]} for field in simulate_fields(5)
)
COMPOSITES = costain_image(UNSEEN, BARCODES, "shot noise", 0)[1]
WITHOUT_ONE = BARCODES.copy()
WITHOUT_ONE.loc["C", "CD68"] = 0
WITH_DEAD = costain_image(UNSEEN, WITHOUT_ONE, "shot noise", 0)[1]


def squares(image, names=PROTEINS):
    means = pixels.blocks(np.dstack([image[name] for name in names]).astype(float))
    return pd.DataFrame(means.reshape(-1, len(names)), columns=names)


def agreement(decoded):
    return pd.Series(pearson(squares(UNSEEN).to_numpy(), squares(decoded).to_numpy()), PROTEINS)


@pytest.fixture(scope="module")
def decoder():
    return ImageDecoder(BARCODES, ["HH3"], pixel_size=1, n_steps=300).fit(TRAINING)


@pytest.fixture(scope="module")
def adapt(decoder):
    check = FitCheck(BARCODES).fit(pd.concat(map(squares, TRAINING)))

    def adapted_to(composites):
        found = check.account(squares(composites, BARCODES.index), linear=True)
        return found.adapt_images(decoder)

    return adapted_to


@pytest.mark.parametrize("n_ions", [1, 5, 32, 1000])
def test_ions_are_split_with_the_mean_and_covariance_of_a_multinomial(n_ions):
    chances, counts = np.array([0.5, 0.25, 0.125]), np.full((1, 200_000, 1), n_ions, np.float32)
    channels = pixels.split_ions(counts, chances[None, None], np.random.default_rng(0))[0]
    assert channels.min() >= 0
    np.testing.assert_allclose(channels.mean(axis=0), n_ions * chances, rtol=0.02)
    expected = np.diag(chances) - np.outer(chances, chances)
    np.testing.assert_allclose(np.cov(channels.T) / n_ions, expected, atol=0.004)


def test_an_ideal_slide_counts_every_ion_once():
    total = sum(UNSEEN[name].astype(float) for name in PROTEINS)
    np.testing.assert_allclose(sum(COMPOSITES[name] for name in "ABCD"), total, rtol=1e-5)
    assert set(COMPOSITES) == {*"ABCD", "HH3"}


def test_the_value_of_a_count_is_found_from_the_noise():
    rng, shape = np.random.default_rng(0), (200, 200)
    assert pixels.value_of_a_count([rng.poisson(0.5, shape)]) == 1
    for gain in (0.001, 37):
        found = pixels.value_of_a_count([gain * rng.poisson(40, shape)])
        assert found == pytest.approx(gain, rel=0.25)


def test_it_beats_least_squares_on_an_unseen_field(decoder):
    linear = squares(COMPOSITES, BARCODES.index).to_numpy() @ np.linalg.pinv(BARCODES).T
    baseline = pearson(squares(UNSEEN).to_numpy(), linear)
    decoded = decoder.predict(COMPOSITES)
    assert agreement(decoded).min() > 0.9
    assert 1 - agreement(decoded).mean() < (1 - baseline.mean()) / 4
    np.testing.assert_allclose(squares(decoded).mean(), squares(UNSEEN).mean(), rtol=0.25)
    np.testing.assert_array_equal(decoded["Ki67"], COMPOSITES["D"])
    scores = score_images(decoder, [UNSEEN], "shot noise")
    np.testing.assert_allclose(scores["squares"], agreement(decoded), atol=1e-4)


@settings(max_examples=8, deadline=None)
@given(st.integers(1, 300), st.integers(1, 40), st.sampled_from([0.01, 1, 1e4]))
def test_any_size_gives_finite_proteins_only_where_their_channels_have_ions(
    decoder, height, width, gain
):
    rng = np.random.default_rng(height)
    image = {name: gain * rng.poisson(0.7, (height, width)) for name in COMPOSITES}
    for name, plane in decoder.predict(image).items():
        own = sum(image[channel] for channel in BARCODES.index[BARCODES[name] > 0])
        assert plane.shape == (height, width)
        assert ((plane >= 0) & (plane <= 2.001 * own)).all()


@pytest.mark.parametrize("adapted", [False, True])
def test_tiles_join_without_seams(decoder, adapt, adapted):
    decoder = adapt(WITH_DEAD) if adapted else decoder
    large = {name: np.tile(plane, (2, 2))[:400, :333] for name, plane in COMPOSITES.items()}
    (margin, step), whole = decoder.tiling(), decoder.predict(large)
    cut = np.s_[37 * step : 37 * step + 200, 41 * step : 41 * step + 150]  # across both seams
    inner = np.s_[margin:-margin, margin:-margin]
    for name, plane in decoder.predict({name: plane[cut] for name, plane in large.items()}).items():
        np.testing.assert_allclose(plane[inner], whole[name][cut][inner], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", PROTEINS)
def test_a_removed_protein_is_not_invented(decoder, name):
    composites = costain_image(UNSEEN | {name: 0 * UNSEEN[name]}, BARCODES, "shot noise", 0)[1]
    gate = squares(UNSEEN)[name].quantile(0.995) / 3
    assert (squares(decoder.predict(composites))[name] > gate).mean() < 0.01


def test_channels_are_matched_by_name(decoder):
    retyped = {name.lower(): COMPOSITES[name] for name in reversed(COMPOSITES)} | {"x": None}
    np.testing.assert_array_equal(
        decoder.predict(retyped)["CD3"], decoder.predict(COMPOSITES)["CD3"]
    )


def test_it_adapts_to_another_unit_and_to_swapped_channels(decoder, adapt):
    usual = agreement(decoder.predict(COMPOSITES)).mean()
    slides = [{name: gain * plane for name, plane in COMPOSITES.items()} for gain in (0.01, 100)]
    slides += [COMPOSITES | {"A": COMPOSITES[other], other: COMPOSITES["A"]} for other in "BCD"]
    for slide in slides:
        assert agreement(adapt(slide).predict(slide)).mean() > usual - 0.01


def test_adapting_leaves_a_sound_slide_as_accurate_as_it_was(decoder, adapt):
    slide = costain_image(UNSEEN, BARCODES, Slide(True, 0.2, brightness=0.6), 0)[1]
    before, after = (agreement(d.predict(slide)) for d in (decoder, adapt(slide)))
    np.testing.assert_allclose(after, before, atol=0.002)


def test_it_decodes_around_a_dead_conjugate(decoder, adapt):
    before, after = (agreement(d.predict(WITH_DEAD)) for d in (decoder, adapt(WITH_DEAD)))
    assert after["CD68"] > 0.9
    assert 1 - after.mean() < (1 - before.mean()) / 2


def test_adapting_keeps_the_shares_that_calibration_found(decoder):
    real = BARCODES.assign(CD3=[0.65, 0.35, 0, 0])
    check = FitCheck(BARCODES, real).fit(pd.concat(map(squares, TRAINING)))
    slide = squares(costain_image(UNSEEN, real, "shot noise", 0)[1], BARCODES.index)
    mixing = check.account(slide, linear=True).adapt_images(decoder.with_mixing(real)).barcodes_
    np.testing.assert_allclose(mixing / mixing.sum(), real)


def test_a_nearly_empty_channel_in_sparse_tissue_is_not_taken_for_dead_conjugates(real_data):
    real_data("dcis")
    pairs = {"CD3": "BC", "CD8": "AC", "CD4": "BD", "CD68": "DE", "PanKRT": "EF", "SMA": "DF"}
    barcodes = pd.DataFrame({p: dict.fromkeys(pair, 0.5) for p, pair in pairs.items()}).fillna(0)
    images = [field.image for field in breast_fields(list(pairs))]
    training = pd.concat(squares(image, list(pairs)) for image in images[::2])
    check, rng = (
        FitCheck(barcodes).fit(training.sample(20_000, random_state=0)),
        np.random.default_rng(0),
    )

    def dead(mixing):
        stained = (costain_image(image, mixing, "shot noise", 0)[1] for image in images[1::4])
        cells = pd.concat(squares(image, barcodes.index) for image in stained)
        cells += rng.poisson(64 * 0.03, cells.shape) / 64  # stray ions
        return list(check.account(cells, True).conjugates.query("verdict == 'dead'")["protein"])

    assert dead(barcodes) == []
    assert dead(barcodes.assign(CD8=barcodes["CD8"] * (barcodes.index != "C"))) == ["CD8"]


def test_it_is_stored_and_pickled_whole(decoder, adapt):
    for original in decoder, adapt(WITH_DEAD):
        expected = original.predict(COMPOSITES)["SMA"]
        copies = ImageDecoder.from_state(*original.to_state()), pickle.loads(pickle.dumps(original))
        for restored in copies:
            np.testing.assert_allclose(restored.predict(COMPOSITES)["SMA"], expected, atol=1e-4)
            assert restored.pixel_size == 1


def test_one_small_fluorescence_image_is_enough_to_train_on():
    def lit(image):
        rng = np.random.default_rng(0)
        return {name: 30.0 * rng.poisson(20.0 * plane + 0.5) for name, plane in image.items()}

    strip = {name: plane[100:120] for name, plane in TRAINING[0].items()}
    fitted = ImageDecoder(BARCODES, "HH3", n_steps=150).fit(lit(strip))
    assert score_images(fitted, [lit(UNSEEN)], Slide())["squares"].median() > 0.85


WITH_NAN = COMPOSITES["B"].copy()
WITH_NAN[255, 1] = np.nan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"B": None}, "Missing from the composite image: 'B'"),
        ({"HH3": None}, "Missing from the composite image: 'HH3'"),
        ({"B": WITH_NAN}, "NaN or infinity in 'B'"),
        ({"B": COMPOSITES["B"][1:]}, "'B' has the shape"),
        ({"B": COMPOSITES["B"] - COMPOSITES["B"].mean()}, "too often negative"),
    ],
)
def test_unusable_composites_are_refused(decoder, change, message):
    image = {name: plane for name, plane in (COMPOSITES | change).items() if plane is not None}
    with pytest.raises(InputError, match=message):
        decoder.predict(image)


def test_another_pixel_size_is_refused(decoder):
    assert decoder.predict(COMPOSITES, pixel_size=0.98)
    with pytest.raises(InputError, match=r"pixels of 1 µm, and these are 0\.5"):
        decoder.predict(COMPOSITES, pixel_size=0.5)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "from one image"),
        ([UNSEEN, COMPOSITES], "Missing from training image 2: 'CD3'"),
        ([UNSEEN | {"SMA": 0 * UNSEEN["SMA"]}], "zero in every training image: 'SMA'"),
        ([UNSEEN | {"SMA": WITH_NAN}], "NaN or infinity in 'SMA'"),
        ([dict.fromkeys(UNSEEN, np.broadcast_to(1, (20_000, 20_000)))], "200,000,000 pixels"),
        (np.zeros((1, 7, 30, 30)), "as a mapping"),
    ],
)
def test_unusable_training_images_are_refused(images, message):
    with pytest.raises(InputError, match=message):
        ImageDecoder(BARCODES, ["HH3"]).fit(images)


def test_barcodes_for_pixels_part_proteins_that_lie_together():
    """Two pairs fill the same places at random ratios, and each has a corner of the field."""
    rng, image = np.random.default_rng(0), {"DNA1": np.ones((96, 96)), "Blank": np.ones((96, 96))}
    for name, half in zip("abcd", (0, 0, 1, 1), strict=True):
        levels = rng.exponential(8, (24, 24)).repeat(4, 0).repeat(4, 1)
        image[name] = rng.poisson(levels * (np.arange(96) // 48 == half))
    barcodes = design_barcodes([image], 3, n_trials=200)
    assert list(barcodes) == list("abcd")
    for pair in "ab", "cd":
        assert np.linalg.cond(barcodes[list(pair)]) < 2.7


def test_a_short_training_tells_good_barcodes_from_bad():
    simulator = pixels.PixelSimulator(TRAINING, PROTEINS, ["HH3"], np.random.default_rng(0))
    drowned = BARCODES.assign(CD3=BARCODES["CD68"], Ki67=BARCODES["PanKRT"])
    drowned.loc["D", "SMA"] = 1
    good, bad = (audition(simulator, each.to_numpy(), 100, 0) for each in (BARCODES, drowned))
    assert good[PROTEINS.index("CD3")] < 0.5 * bad[PROTEINS.index("CD3")]


@pytest.mark.parametrize(
    ("others", "options", "also_barcoded"),
    [
        (["HH3"], {}, []),
        (["HH3", "DNA1", "Blank"], {}, ["HH3"]),
        (["DNA1", "Ba138"], {"keep": "Ba138"}, ["Ba138"]),
    ],
)
def test_a_nuclear_stain_stays_outside_the_barcodes(others, options, also_barcoded):
    planes = np.random.default_rng(0).poisson(0.5, (6, 48, 48))
    image = dict(zip(["CD3", "CD20", "SMA", *others], planes, strict=False))
    barcodes = design_barcodes([image], 3, n_trials=16, **options)
    assert list(barcodes) == ["CD3", "CD20", "SMA", *also_barcoded]


@pytest.mark.parametrize("as_cells", [False, True])
def test_three_isotopes_put_eleven_real_proteins_into_four_channels(real_data, as_cells):
    real_data("imc-spleen")
    (field,) = spleen_fields(fields="ROI002")
    names = [name for name in field.image if "DNA" not in name]
    training = squares(field.image, names) if as_cells else field.image
    with pytest.raises(InputError, match="at least 5 channels"):
        design_barcodes(training, 4)
    barcodes = design_barcodes(training, 4, max_per_protein=3, n_trials=80)
    assert barcodes.shape == (4, 11)
    assert not (barcodes > 0).T.duplicated().any()
    assert (barcodes > 0).sum().max() == 3
    np.testing.assert_allclose(barcodes.sum(), 1)
