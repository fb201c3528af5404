import numpy as np
import pytest
from planted import plant, relative_error
from sklearn.utils.estimator_checks import parametrize_with_checks

from ormf import ORMF, OrmfError
from ormf.device import ArrayLibrary, find_device
from ormf.learner import start_learner
from ormf.settings import LearnerSettings

RNG = np.random.default_rng(0)
DEGENERATE = {
    "zeros": np.zeros((50, 20)),
    "constant": np.full((50, 20), 3.0),
    "constant columns": np.tile(np.arange(20.0), (50, 1)),
    "no noise": RNG.random((300, 2)) @ RNG.random((2, 20)),
    "one sample": RNG.random((1, 20)),
    "two samples": RNG.random((2, 20)),
    "one feature": RNG.random((50, 1)),
    "one entry": np.ones((1, 1)),
}


@parametrize_with_checks([ORMF(), ORMF(2)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options", [{}, {"n_components": 5}, {"nonneg": True}, {"n_components": 5, "nonneg": True}], ids=str
)
@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_input_is_rebuilt(name, options):
    data = DEGENERATE[name]
    model = ORMF(batch_size=48, **options).fit(data)
    codes, outliers = model.decompose(data)
    assert np.isfinite(model.noise_).all()
    tolerance = 0.6 if name in ("two samples", "one feature") else 0.01
    np.testing.assert_allclose(codes @ model.components_ + outliers, data, atol=tolerance)


def test_uint8_never_wraps():
    frames = np.full((120, 24, 24), 200, np.uint8)
    places = np.random.default_rng(0).random(frames.shape)
    frames[places < 0.02], frames[places > 0.98] = 10, 250
    data = frames.reshape(120, -1)
    outliers = ORMF().fit(data).decompose(data)[1]
    np.testing.assert_allclose(outliers, data - 200.0, atol=0.5)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (RNG.normal(size=(50, 8)), {"nonneg": True}, "negative"),
        (np.full((50, 8), np.nan), {}, "only gaps"),
        (np.ones((50, 8)), {"n_components": 0}, "rank"),
        (np.ones((50, 8)), {"exact": (1, 0)}, "penalties"),
        (np.ones((50, 8)), {"device": "abacus"}, "cpu or cuda"),
    ],
)
def test_refusals_name_the_cause(data, options, cause):
    with pytest.raises(OrmfError, match=cause):
        ORMF(**options).fit(data)


def learn_and_encode(data, settings, device):
    learner = start_learner(settings, data[:300], device)
    for batch in np.array_split(data, 3):
        learner = learner.step(batch)
    encoding = learner.encoder(data)
    return encoding.codes @ learner.encoder.dictionary, encoding.outliers


@pytest.mark.parametrize(
    "settings",
    [LearnerSettings(), LearnerSettings(4, nonneg=True), LearnerSettings(4, exact=(0.01, 0.1))],
    ids=["signed", "nonneg", "exact"],
)
@pytest.mark.parametrize("library", ["numpy", "array_api_strict", "cuda"])
def test_other_devices_agree_with_the_cpu(settings, library):
    """array_api_strict refuses to mix with NumPy arrays, as a GPU's arrays do."""
    try:
        device = find_device("cuda") if library == "cuda" else ArrayLibrary(library)
    except OrmfError as absent:
        pytest.skip(str(absent))
    data = plant(n=900, gaps=0.1).data
    data[:400, :3] = np.nan
    for found, expected in zip(
        learn_and_encode(data, settings, device), learn_and_encode(data, settings, None), strict=True
    ):
        assert relative_error(found, expected) < 1e-3
