"""The one learner. `docs/method.md` has its model, and which name here is which symbol there."""
