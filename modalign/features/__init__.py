"""The cache of frozen encoders' features, and a data set of them."""
