"""A result in words and pictures: the HTML page, and the plots that it shares with notebooks."""
