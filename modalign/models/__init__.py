"""The two networks, the model that wraps either for use, its folder on disk, and scoring rules."""
