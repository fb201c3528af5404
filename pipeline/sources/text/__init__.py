"""Delimited text, for tables and edge lists. Arrow parses it; this works out how it is written."""
