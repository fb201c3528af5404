"""The dataset that `open_result` gives: xarray's own, with the summary and the plots of the report."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import xarray as xr

from ormf.errors import OrmfError

if TYPE_CHECKING:
    import pandas as pd

    from ormf.pipeline.report.style import Chart
    from ormf.pipeline.results.stored import Stored
    from ormf.pipeline.store.places import Place
    from ormf.pipeline.store.record import Record


class Result(xr.Dataset):  # type: ignore[no-untyped-call, unused-ignore]
    """Each `plot_` method returns a matplotlib figure, and reads a bounded part of the store."""

    __slots__ = ("_commit",)
    _commit: tuple[Place, Record]

    @classmethod
    def of(cls, dataset: xr.Dataset, place: Place, record: Record) -> Result:
        result = cls(dataset.data_vars, dataset.coords, dataset.attrs)
        result.encoding, result._commit = dataset.encoding, (place, record)
        return result

    def _stored(self) -> Stored:
        from ormf.pipeline.results.stored import Stored

        # What xarray derives from a result has its class but not its commit, and may be any part of it.
        if not hasattr(self, "_commit"):
            raise OrmfError("This describes a whole result; call it on what open_result returned.")
        return Stored(*self._commit)

    def _repr_html_(self) -> str:
        if not hasattr(self, "_commit"):
            return super()._repr_html_()
        from ormf.pipeline.report import templates
        from ormf.pipeline.results import summary

        return templates.render("notebook.html", **summary.headline(self._stored())) + super()._repr_html_()

    def modes(self, weights: xr.DataArray | None = None, standardize: bool = False) -> xr.Dataset:
        """The principal components (EOFs) of the low-rank part, which is `mean + scores @ patterns`.

        `weights` multiply the centred features first, as `np.sqrt(np.cos(np.deg2rad(result.lat)))` does for area.
        `standardize` divides each by its standard deviation before that, for features of unlike units.
        """
        from ormf.pipeline.results.modes import modes

        return modes(self._stored(), self, weights, standardize)

    def forecast(self, steps: int) -> xr.Dataset:
        """The `expected` values at the next `steps` times, and their standard `error`."""
        from ormf.pipeline.results.forecasts import forecast

        return forecast(self._stored(), steps)

    def to_netcdf(self, *arguments: Any, **options: Any) -> Any:  # type: ignore[override, unused-ignore]
        """As xarray's, with nested attributes written as JSON text."""
        from ormf.pipeline.exports.netcdf import portable

        return portable(self).to_netcdf(*arguments, **options)

    def plot_atoms(self) -> Chart:
        """The most used atoms of the latest dictionary."""
        from ormf.pipeline.report import pictures, views
        from ormf.pipeline.results import series

        stored = self._stored()
        return pictures.draw_atoms(views.View(stored), series.read_codes(stored).usage)

    def plot_sample(self, sample: int | None = None) -> Chart:
        """Input, low-rank part and outliers of a sample, counted from 0. By default, the most unusual."""
        from ormf.pipeline.report import pictures

        return pictures.draw_sample(self._stored(), sample, is_titled=True)

    def plot_scores(self, unusual: int = 5) -> Chart:
        """The outlier score of every sample, with the most unusual marked."""
        from ormf.pipeline.report import charts
        from ormf.pipeline.results import series

        stored = self._stored()
        return charts.draw_scores(stored, series.read_scores(stored, unusual))

    def plot_codes(self) -> Chart:
        """The codes of the most used atoms."""
        from ormf.pipeline.report import charts
        from ormf.pipeline.results import series

        stored = self._stored()
        return charts.draw_codes(stored, series.read_codes(stored))

    def plot_learning(self) -> Chart:
        """Loss, movement of the atoms and share of outliers, after each minibatch."""
        from ormf.pipeline.report import charts
        from ormf.pipeline.results import series

        stored = self._stored()
        return charts.draw_learning(stored, series.read_curves(stored))

    def plot_drift(self) -> Chart:
        """How far each version of the dictionary is from the one before."""
        from ormf.pipeline.report import charts
        from ormf.pipeline.results import series

        stored = self._stored()
        return charts.draw_drift(stored, series.read_drift(stored))

    def plot_rank(self) -> Chart:
        """The strength of each pattern against the noise."""
        from ormf.pipeline.report import charts

        return charts.draw_rank(self._stored())

    def events(self) -> pd.DataFrame:
        """What moved in a video: when, where and how large."""
        import pandas as pd

        from ormf.pipeline.results import footage

        return pd.DataFrame(footage.event_table(self._stored()))
