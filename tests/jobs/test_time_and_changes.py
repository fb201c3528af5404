"""Fills and incidents where sensors wake, rows are corrected or marked, and files leave."""

import numpy as np
import pandas as pd
import pytest

from ormf import OrmfError
from ormf.pipeline import factorize, mark, open_result, verify


def plant(n=480, seed=0):
    """The truth, and the same with a tenth of it hidden."""
    rng, times = np.random.default_rng(seed), pd.date_range("2025-03-01", periods=n, freq="h", name="time")
    causes = np.c_[rng.normal(size=n).cumsum() / 3, np.sin(2 * np.pi * times.hour / 24)]
    values = 100 + causes @ rng.uniform(1, 5, (2, 6)) + rng.normal(0, 0.2, (n, 6))
    truth = pd.DataFrame(values, times).add_prefix("s").round(3)
    return truth, truth.mask(rng.random(truth.shape) < 0.1)


TRUTH, DATA = plant()


@pytest.fixture
def deliver(tmp_path):
    """Write some files into one folder, and run the job on it."""
    (folder := tmp_path / "in").mkdir()

    def run(**tables):
        for name, table in tables.items():
            (folder / f"{name}.csv").unlink() if table is None else table.to_csv(folder / f"{name}.csv")
        return factorize(folder, tmp_path / "out.zarr")

    return run


def miss(outcome, rows=slice(None), columns=slice(None)):
    fills = open_result(outcome.output).fills.values
    return np.nanmean(np.abs(fills - TRUTH.values[: len(fills)])[rows, columns])


@pytest.mark.parametrize("outage", [slice(179, 200), slice(456, 480)])
def test_an_outage_at_the_end_of_the_first_lines_is_read_as_gaps(deliver, outage):
    data = DATA.copy()
    data.iloc[outage] = np.nan
    outcome = deliver(a=data[:450], b=data[450:])
    assert outcome.figures["samples"] == 480 and open_result(outcome.output).fills[outage].notnull().all()


def test_a_sensor_that_gave_only_a_code_is_learned_when_it_wakes(deliver):
    deliver(a=DATA[:100].assign(s1=-999.0))
    outcome = deliver(b=DATA[100:150])
    assert not open_result(outcome.output).outliers[100:, 1].any()
    assert miss(outcome, slice(100, None), 1) < 1
    verify(outcome.output)


def test_a_constant_sensor_keeps_a_lasting_change_and_loses_a_spike(deliver):
    deliver(a=TRUTH[:400].assign(s1=5.0))
    later = TRUTH[400:].assign(s1=np.r_[np.full(10, 5.0), 90, np.full(29, 5.0), TRUTH.s1[440:]])
    outcome = deliver(b=later)
    outliers = open_result(outcome.output).outliers[400:, 1].values
    assert outliers[10] == pytest.approx(85) and not outliers[41:].any()
    verify(outcome.output)


@pytest.mark.parametrize("period", [("2025-03-05T08:00", "2025-03-05T09:00"), ("2025-03-17", "2025-03-19")])
def test_a_mark_keeps_the_model_if_the_input_has_little_to_learn_anew_from(deliver, period):
    outcome = deliver(a=DATA[:400])
    before = miss(outcome)
    mark(outcome.output, "bad", from_=period[0], to=period[1])
    assert miss(deliver(a=None, b=DATA[400:403]), slice(400)) < 1.2 * before


def test_a_correction_of_old_rows_opens_no_incident(deliver):
    deliver(a=TRUTH)
    corrected = TRUTH.copy()
    corrected.iloc[100:120, 2] = np.nan
    outcome = deliver(a=corrected)
    assert outcome.figures["corrected_samples"] == 20 and not outcome.alerts


def test_two_sites_that_share_their_times_get_no_forecast(deliver):
    outcome = deliver(north=DATA.assign(site="n"), south=(plant(seed=1)[1] + 200).assign(site="s"))
    with pytest.raises(OrmfError, match="one site"):
        open_result(outcome.output).forecast(1)


@pytest.mark.parametrize("quantile", [0.3, 0.8])
def test_a_bound_holds_through_a_run_that_stays_clear_of_it(deliver, quantile):
    humidity = (DATA.s0 - DATA.s0[:300].quantile(quantile) + 100).clip(upper=100)
    data = DATA.assign(humidity=humidity.where(humidity[:300].reindex(DATA.index).notna() | (humidity < 100)))
    deliver(a=data[:300])
    assert open_result(deliver(b=data[300:]).output).fills[:, 6].max() <= 100
