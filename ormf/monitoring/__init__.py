"""Incidents in a stream of rows. `detector.update(state, rows)` returns the next state and the incidents."""
