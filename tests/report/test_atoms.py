"""The report draws every atom, with its features in their own order."""

import numpy as np
import pandas as pd

from ormf.pipeline import apply
from ormf.pipeline.report.pictures import draw_atoms
from ormf.pipeline.report.views import View
from ormf.pipeline.results.stored import Stored


def test_each_of_many_atoms_has_a_bar_for_each_named_feature(tmp_path):
    rng, names = np.random.default_rng(0), [f"kind{number}" for number in range(30, 0, -1)]
    atoms = rng.dirichlet(np.ones(30), 14)
    apply(
        atoms, pd.DataFrame(rng.poisson(100 * rng.random((40, 14)) @ atoms), columns=names), tmp_path / "out"
    )
    panels = draw_atoms(View(Stored.at(tmp_path / "out")), np.arange(14, 0, -1) / 105).axes
    heights = [[bar[1, 1] for bar in panel.collections[0].get_segments()] for panel in panels]
    np.testing.assert_allclose(heights, atoms, atol=1e-6)
    assert [label.get_text() for label in panels[0].get_xticklabels()] == names[::3]
