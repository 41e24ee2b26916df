"""One reader for each family of layouts. Each turns its source into rows, and decodes no media."""
