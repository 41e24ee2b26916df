"""The trained part of a model, between its encoders and an embedding or a language model."""
