"""Encoders around transformers' models. Importing the modules here imports transformers."""
