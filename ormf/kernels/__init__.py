"""The passes over a minibatch, in two versions with the same functions: `reference` and `fused`."""
