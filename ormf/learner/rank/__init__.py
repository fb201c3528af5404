"""How many atoms there are: the first model, and its growth."""
