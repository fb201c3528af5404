"""Reading a stored result: its arrays and labels, its figures, and whether it is sound."""
