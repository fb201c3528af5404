"""Each compiled kernel against its plain reference."""

import numpy as np
import pytest
import video_reference as reference
from scipy import ndimage

from ormf.kernels.compiling import read_only
from ormf.video import strips
from ormf.video.background import fitting, noise, update
from ormf.video.background.model import Background
from ormf.video.grid import GAP, STEPS, Grid, shrink_frames
from ormf.video.masks import pixels, random_field, regions, windows
from ormf.video.masks.comparison import compare

SHAPES = [(1, 1), (1, 9), (7, 1), (3, 4), (37, 53), (48, 80)]
PARAMETERS = random_field.PARAMETERS


def blobs(rng, shape, share=0.3, size=1.5):
    field = ndimage.gaussian_filter(rng.normal(size=shape), size)
    return field > np.quantile(field, 1 - share)


def changed_scene(shape, seed=0):
    """A picture with objects, shadows, ghosts and shifted parts; its background; and the noise."""
    rng = np.random.default_rng(seed)
    scenery = 1000 + 900 * ndimage.gaussian_filter(rng.normal(size=(3, *shape)), (0.5, 1, 1))
    picture, background = scenery + rng.normal(0, 20, scenery.shape), scenery.copy()
    picture = np.where(blobs(rng, shape, 0.2, 3), np.roll(picture, 2, axis=2), picture)
    picture[:, blobs(rng, shape, 0.1, 4)] *= 0.4
    picture[:, blobs(rng, shape, 0.1, 2)] = [[1800], [300], [200]]
    background[:, blobs(rng, shape, 0.05, 2)] = 50
    levels = rng.uniform(1, 20, shape) * STEPS
    whitening = noise.whitening_planes(
        noise.covariance_of(noise.isotropic(levels, levels / 4)), background.astype(np.float32)
    )
    return picture.astype(np.int16), background.astype(np.int16), whitening


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize(("cell", "channels"), [(1, 3), (1, 1), (2, 3), (3, 4), (5, 2)])
def test_shrink(dtype, cell, channels):
    images = read_only(np.random.default_rng(0).uniform(0, 255, (2, 11, 23, channels)).astype(dtype))
    expected = reference.shrink(images, cell, 8.0, 100.0)
    pictures, atoms = np.empty(expected.shape, np.int16), np.empty(expected.shape, np.float32)
    shrink_frames(images, cell, 8.0, 100.0, pictures)
    shrink_frames(read_only(images.astype(np.float32)), cell, 8.0, 0.0, atoms)
    np.testing.assert_allclose(pictures, expected, atol=0.501)
    np.testing.assert_allclose(atoms, expected + 100, rtol=1e-5)


def test_shrink_marks_gaps_and_saturates():
    images = np.array([np.nan, np.inf, 1e9, -1e9, 2], np.float32).reshape(1, 1, 5, 1)
    pictures = np.empty((1, 3, 1, 5), np.int16)
    shrink_frames(read_only(images), 1, 8.0, 0.0, pictures)
    assert pictures[0, 1, 0].tolist() == [GAP, GAP, 32767, -32767, 16]


@pytest.mark.parametrize("rank", [1, 5, 8])
@pytest.mark.parametrize(("gain", "excluded"), [(1.0, 0.0), (1.0, 0.7), (0.6, 0.6), (2.6, 0.1)])
def test_codes_match_the_reference_and_the_truth(rank, gain, excluded):
    rng, n_probes = np.random.default_rng(rank), 500
    atoms = rng.normal(0, 10, (rank, 3, n_probes))
    atoms[0] = rng.uniform(300, 1500, (3, n_probes))
    usual = np.eye(rank)[0]
    truth = np.append(gain, rng.normal(0, 1, rank - 1))
    picture = np.tensordot(truth, atoms, 1) + rng.normal(0, 10, (3, n_probes))
    covered = rng.random(n_probes) < excluded
    picture[:, covered] = rng.uniform(0, 2000, (3, covered.sum()))
    picture = picture.astype(np.int16)
    picture[:, :5] = GAP

    inverse_noise, padded = np.full(n_probes, 0.05, np.float32), np.zeros((3, 8, n_probes), np.float32)
    padded[:, :rank] = atoms.transpose(1, 0, 2) * 0.05
    codes = np.empty((1, rank), np.float32)
    probes = np.arange(n_probes)
    fitting.fit_codes(picture[None, :, None], 0.0, probes, inverse_noise, padded, usual, codes)
    values = np.where(picture == GAP, np.nan, picture * 0.05)
    np.testing.assert_allclose(codes[0], reference.fit_code(values, atoms * 0.05, usual), atol=2e-3)
    assert np.abs(np.tensordot(codes[0] - truth, atoms, 1)).mean() < 3


@pytest.mark.parametrize("rank", [1, 5, 8])
def test_render(rank):
    rng = np.random.default_rng(0)
    code = rng.normal(size=rank).astype(np.float32)
    atoms = rng.normal(0, 500, (rank, 3, 13, 21)).astype(np.float32)
    picture = np.where(rng.random((3, 9, 17)) < 0.1, GAP, 7).astype(np.int16)
    filled, out = picture.copy(), np.empty_like(picture)
    fitting.render(code, atoms, 30.0, 900.0, (4, 2), filled, out)
    np.testing.assert_allclose(out, reference.render(code, atoms, 30.0, 900.0)[:, 4:, 2:19], atol=0.51)
    np.testing.assert_array_equal(filled, np.where(picture == GAP, out, 7))


def test_whitening_gives_the_mahalanobis_distance():
    rng = np.random.default_rng(0)
    root, colour, plate = rng.normal(0, 50, (3, 3)), rng.normal(0, 90, 3), rng.uniform(0, 2000, 3)
    covariance = root @ root.T
    planes = np.array([covariance[pair] for pair in noise.PAIRS] + [1], np.float32)
    floor = (
        noise.BRIGHTNESS_FLOOR**2
        + noise.COLOUR_FLOOR**2 * np.eye(3)
        + noise.GAIN_FLOOR**2 * np.outer(plate, plate)
    )
    z = reference.whiten(colour, noise.whitening_planes(planes, plate.astype(np.float32)))
    assert z @ z == pytest.approx(colour @ np.linalg.solve(covariance + floor, colour), rel=1e-2)


def test_residual_sums():
    rng, (picture, background, whitening) = np.random.default_rng(0), changed_scene((20, 70))
    pictures, atoms = (
        np.stack([picture, picture[::-1]]).reshape(2, 3, -1),
        background.reshape(1, -1) / np.float32(2),
    )
    pictures[0, 1, 50:60], excluded = GAP, rng.random((2, 1400)) < 0.2
    codes, clips, factors = np.float32([[2], [2.1]]), np.float32([2, 3]), rng.random((2, 3), np.float32)
    inputs = pictures, excluded, np.float32(5), atoms, whitening[6].ravel(), codes, clips, factors
    sums = np.zeros((3, 3, 1000), np.float32)
    update.residual_sums(*inputs, 30, sums)
    np.testing.assert_allclose(sums, reference.residual_sums(*inputs)[..., 30:1030], atol=0.01, rtol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_noise_products(shape):
    picture, background, whitening = changed_scene(shape)
    excluded, sums = np.random.default_rng(0).random(shape) < 0.3, np.ones((8, *shape), np.float32)
    noise.add_products(picture, background, excluded, whitening, np.float32(0.5), sums)
    expected = 1 + reference.products(picture, background, excluded, whitening, 0.5)
    np.testing.assert_allclose(sums, expected, rtol=1e-3, atol=0.1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rank", [1, 8, 11])
def test_the_screen_passes_all_positive_evidence(shape, rank):
    (picture, background, whitening), rng = changed_scene(shape), np.random.default_rng(0)
    codes, atoms = rng.normal(size=(1, rank)).astype(np.float32), rng.normal(0, 50, (rank, 3, *shape))
    codes[0, 0] = 1
    atoms[0] += background + 30 - np.tensordot(codes[0], atoms, 1)
    background, changed = np.minimum(background, 1100), np.empty((1, *shape), np.uint8)
    model = strips.padded(codes), atoms.astype(np.float32), 30.0, 1100.0, whitening, PARAMETERS
    (score,) = windows.screen(picture[None], *model, changed)
    distances = np.linalg.norm(reference.whiten(picture - 1.0 * background, whitening), axis=0)
    assert score == pytest.approx(np.sqrt(np.mean(distances**2) / 3), rel=1e-3)
    assert changed[0, reference.fill_evidence(picture, background, whitening, PARAMETERS) > 1e-3].all()
    assert not changed[0, distances < PARAMETERS.threshold_in_patch].any()


@pytest.mark.parametrize("seed", range(6))
def test_windows_label_as_the_whole_picture_does(seed):
    rng, shape = np.random.default_rng(seed), (150, 250)
    changed, plain, _ = changed_scene(shape, seed)
    root = noise.isotropic(*np.full((2, *shape), 3.0 * STEPS))
    background = Background(Grid(*shape, 3), plain[None].astype(np.float32), np.ones(1), root)
    picture = np.where(blobs(rng, shape, 0.01 * 2**seed, 6), changed, plain)
    (kinds,) = compare(background, picture[None]).kinds
    evidence = reference.fill_evidence(picture, plain, background.whitening, PARAMETERS)
    whole = (
        reference.solve_field(evidence, reference.fill_boundary_costs(picture, plain, PARAMETERS), PARAMETERS)
        > 0
    )
    whole = reference.fill_holes(whole, regions.RegionThresholds.for_cells(whole.size).hole)
    assert np.count_nonzero((kinds > 0) != whole) < 0.03 * whole.sum()

    covered = np.zeros(shape, int)
    for top, left, bottom, right in windows.find_windows(
        np.uint8(windows.ENOUGH_VOTES // 4) * (evidence > 0)
    ):
        covered[top:bottom, left:right] += 1
    assert covered.max() == 1
    assert seed > 0 or covered.mean() < 0.3


@pytest.mark.parametrize("shape", SHAPES)
def test_evidence_bonds_and_labels(shape):
    picture, background, whitening = changed_scene(shape)
    evidence, boundary_costs = np.empty(shape, np.float32), np.full((3, *shape), np.nan, np.float32)
    random_field.fill_evidence(picture, background, whitening, PARAMETERS, boundary_costs, evidence)
    np.testing.assert_allclose(
        evidence, reference.fill_evidence(picture, background, whitening, PARAMETERS), atol=2e-3
    )

    random_field.fill_boundary_costs(picture, background, PARAMETERS, boundary_costs)
    np.testing.assert_allclose(
        boundary_costs, reference.fill_boundary_costs(picture, background, PARAMETERS), atol=1e-5
    )

    belief, labels = reference.solve_field(evidence, boundary_costs, PARAMETERS), np.empty(shape, np.uint8)
    random_field.solve_field(evidence, boundary_costs, PARAMETERS, labels)
    decided = np.abs(belief) > 1e-4
    np.testing.assert_array_equal(labels[decided], belief[decided] > 0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [0.1, 1.0])
def test_holes(shape, size):
    mask = blobs(np.random.default_rng(0), shape, 0.6, size)
    labels = mask.astype(np.uint8)
    regions.fill_holes(labels, 6)
    np.testing.assert_array_equal(labels, reference.fill_holes(mask, 6))


def test_kinds_of_region():
    found = set()
    for seed, shape in enumerate(SHAPES + 4 * SHAPES[-1:]):
        picture, background, whitening = changed_scene(shape, seed)
        limits = regions.RegionThresholds(speck=3, small=10, hole=0, dot_step=4, sway=3.0, dot_contrast=4.0)
        mask = np.abs(picture - background).max(axis=0) > 350
        kinds = mask.astype(np.uint8)
        scene = picture, background, whitening, np.indices(shape)[1] < shape[1] / 2, limits
        regions.classify(*scene, kinds)
        np.testing.assert_array_equal(kinds, reference.classify(*scene, mask))
        found |= set(np.unique(kinds).tolist())
    assert found == set(range(regions.OBJECT + 1))


@pytest.mark.parametrize("shape", SHAPES)
def test_objects_that_are_kept(shape):
    rng, limits = (
        np.random.default_rng(0),
        regions.RegionThresholds(speck=0, small=12, hole=0, dot_step=2, sway=1.0),
    )
    labels = [ndimage.label(blobs(rng, shape, 0.25, 1.0), np.ones((3, 3)))[0] for _ in range(4)]
    kinds = np.stack(
        [(each > 0) * rng.integers(2, regions.OBJECT + 1, each.max() + 1)[each] for each in labels]
    ).astype(np.uint8)
    mask = np.zeros(shape, np.uint8)
    for now in range(1, 4):
        regions.keep_objects(kinds, now, limits, mask)
        np.testing.assert_array_equal(mask, reference.keep_objects(kinds, now, limits))

    objects, found = np.zeros((5, 5), np.int32), ndimage.label(mask, np.ones((3, 3)))[0]
    image, colours = read_only(rng.integers(0, 256, (*shape, 3), np.uint8)), np.zeros((5, 6), np.uint8)
    regions.list_objects(mask, image, 1, 8.0, 0.0, objects, colours)
    for (top, left, bottom, _, area), colour in zip(objects, colours, strict=True):
        regions_here = (found == each for each in found[top, left:] if each)
        region = next((each for each in regions_here if each.sum() == area), None)
        rows = np.indices(shape)[0] * 2 + 1 - top - bottom
        means = [image[region & half].mean(axis=0) for half in (rows <= 0, rows >= 0) if area]
        np.testing.assert_allclose(colour, np.ravel(means) if area else 0, atol=0.51)
    boxes = [
        [y.start, x.start, y.stop, x.stop, np.sum(found == label)]
        for label, (y, x) in enumerate(ndimage.find_objects(found), 1)
    ]
    assert objects.tolist() == (sorted(boxes, key=lambda box: -box[4]) + 5 * [[0] * 5])[:5]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    ("cell", "channels", "rank", "n_fine"), [(1, 3, 8, 0), (1, 1, 1, 1), (3, 3, 5, 1), (2, 4, 9, 9)]
)
def test_outliers_and_rims(dtype, cell, channels, rank, n_fine):
    rng, shape = np.random.default_rng(0), (5, 16, 149, channels)
    rows, columns, line = -(-16 // cell), -(-149 // cell), 149 * channels

    def enlarged(values, axes):
        return values.repeat(cell, axes[0]).repeat(cell, axes[1])[:, :16, :149]

    # Quarters, so that no rounding decides on which side of a limit a residual falls.
    codes = rng.integers(0, 3, (5, rank)).astype(np.float32)
    atoms = rng.integers(0, 40, (rank, rows, columns, channels)).astype(np.float32) / 4
    fine = rng.integers(-8, 8, (n_fine, 16, line)).astype(np.float32) / 4
    coarse = np.tensordot(codes, enlarged(atoms, (1, 2)), 1)
    backgrounds = coarse + np.tensordot(codes[:, :n_fine], fine, 1).reshape(shape)
    images = np.rint(backgrounds + rng.normal(0, 20, shape)).clip(0, 255).astype(dtype)

    cells, masks = blobs(rng, (5, rows, columns)), np.zeros(shape[:3], np.uint8)
    planes, texture = np.moveaxis(atoms, 3, 1).copy(), np.ones((16, line), np.float32)
    for i, image in enumerate(read_only(images)):
        pixels.draw_mask(image, cells[i].view(np.uint8), cell, codes[i], planes, texture, 1.0, masks[i])
        np.testing.assert_array_equal(
            masks[i], reference.draw_mask(image - coarse[i] - codes[i, 0], cells[i], cell)
        )

    if dtype == np.float32:
        images[:, 3, 4], images[:, 9, 20] = np.nan, np.inf
    lines = atoms.repeat(cell, 2)[:, :, :149].reshape(rank, rows, line).copy()
    limits = rng.integers(5, 60, (rows, line)).astype(np.float32)
    outliers = np.zeros((5, 16, line), np.int16 if dtype == np.uint8 else dtype)
    values = read_only(images.reshape(outliers.shape))
    written = np.zeros((5, 16, -(-149 // pixels.RUN)), bool)
    count = pixels.split_rows(values, codes, lines, fine, cell, limits, masks, outliers, written, 0, rows)
    expected = reference.split(
        images - backgrounds, limits.repeat(cell, 0)[:16].reshape(shape[1:]), masks > 0
    )
    np.testing.assert_array_equal(
        outliers.reshape(shape), np.rint(expected) if dtype == np.uint8 else expected
    )
    assert count == np.count_nonzero(outliers)
    pixels.erase(outliers, written, channels)
    assert not outliers.any()
